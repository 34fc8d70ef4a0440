//! A panic on a thread that the figures depend on ends the daemon.
//!
//! The runtime would catch it and go on without the task, and the ledger may be left in mid-change. Samplers and sinks
//! are not watched: without one of them the other figures are still right.

use std::cell::RefCell;
use std::panic;
use std::sync::Once;

use tokio::sync::watch;

use crate::text::Printable;

thread_local! {
    static WATCHER: RefCell<Option<Panics>> = const { RefCell::new(None) };
}

/// The first panic of the threads that it watches.
#[derive(Clone, Default)]
pub struct Panics(watch::Sender<Option<String>>);

impl Panics {
    pub fn watch_this_thread(&self) {
        static HOOK: Once = Once::new();
        HOOK.call_once(|| {
            let print = panic::take_hook();
            panic::set_hook(Box::new(move |panic| {
                print(panic);
                _ = WATCHER.try_with(|watcher| watcher.borrow().iter().for_each(|panics| panics.note(panic)));
            }));
        });
        WATCHER.set(Some(self.clone()));
    }

    pub async fn happened(&self) {
        _ = self.0.subscribe().wait_for(Option::is_some).await;
    }

    pub fn check(&self) -> anyhow::Result<()> {
        let Some(what) = self.0.borrow().clone() else { return Ok(()) };
        anyhow::bail!("the daemon has ended on a bug in mfud, and training is not affected: {}", Printable(&what))
    }

    fn note(&self, panic: &panic::PanicHookInfo) {
        let place = panic.location().map(ToString::to_string).unwrap_or_default();
        let what = format!("{} ({place})", panic.payload_as_str().unwrap_or("a panic"));
        self.0.send_modify(|first| _ = first.get_or_insert(what));
    }
}
