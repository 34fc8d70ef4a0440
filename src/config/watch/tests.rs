use std::fs;
use std::os::unix::fs::symlink;

use super::*;

/// Makes each edit in turn, and expects it to be noticed. Polling is too slow to help, so the events must do it.
fn notices(file: &Path, edits: &[&dyn Fn()]) {
    let (tell, told) = mpsc::channel();
    let files = [file.to_owned()];
    std::thread::spawn(move || {
        let mut watch = Watch::new(Duration::from_secs(3600));
        while tell.send(()).is_ok() {
            watch.changed(&files);
        }
    });
    let next = || told.recv_timeout(Duration::from_secs(60)).unwrap();
    // The thread has started, and then the first call has returned, as it always does.
    next();
    next();
    for edit in edits {
        std::thread::sleep(SETTLE);
        edit();
        next();
    }
}

#[test]
fn writes_renames_and_folders_that_come_later_are_noticed() {
    let root = tempfile::tempdir().unwrap();
    let (file, draft) = (root.path().join("a/b/file"), root.path().join("a/b/draft"));
    let create = || fs::create_dir_all(root.path().join("a/b")).and_then(|()| fs::write(&file, "1")).unwrap();
    let write = || fs::write(&file, "2").unwrap();
    let rename = || fs::write(&draft, "3").and_then(|()| fs::rename(&draft, &file)).unwrap();
    notices(&file, &[&create, &write, &rename, &rename, &write]);
}

#[test]
fn a_swapped_link_and_an_edit_of_its_target_are_noticed() {
    let root = tempfile::tempdir().unwrap();
    let at = |name: &str| root.path().join(name);
    let publish = |version: &str| {
        fs::create_dir(at(version)).unwrap();
        fs::write(at(version).join("file"), version).unwrap();
        symlink(version, at("next")).and_then(|()| fs::rename(at("next"), at("data"))).unwrap();
    };
    publish("1");
    symlink("data/file", at("file")).unwrap();
    notices(&at("file"), &[&|| publish("2"), &|| publish("3"), &|| fs::write(at("3/file"), "edited").unwrap()]);
}
