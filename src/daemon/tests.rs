//! No input is known to cause a panic, so these run the daemon in the test's process and plant one.

use std::time::Duration;

use clap::Parser;

use super::{Daemon, Job, block_on};
use crate::config::Flags;
use crate::hub::Observer;
use crate::ledger::{Event, Input};
use crate::protocol::{Hello, Message};

#[derive(Parser)]
struct Serve {
    #[command(flatten)]
    flags: Flags,
}

struct Bug;

impl Observer for Bug {
    fn event(&mut self, event: &Event) {
        assert!(!matches!(event, Event::Stalled { .. }), "planted");
    }
}

#[test]
fn a_panic_of_the_ticker_ends_the_daemon_with_an_error() {
    let folder = tempfile::tempdir_in("/tmp").unwrap();
    let socket = folder.path().join("mfud.sock");
    let arguments = ["serve", "--listen=127.0.0.1:0", "--stall-after=1ms", "--drain=1h", "--socket"];
    let Serve { flags } = Serve::parse_from(arguments.into_iter().chain(socket.to_str()));
    let mut config = flags.load().unwrap();
    config.options.hardware.simulated = true;

    let outcome = block_on(async {
        let daemon = Daemon::start(&flags, &config).await?;
        daemon.hub.observe(Bug);
        let message = Message::Hello(Hello::new("r").into());
        daemon.hub.submit(&Input::Message { connection: daemon.hub.connect(None), message })?;
        let life = async {
            daemon.until(std::future::pending::<()>()).await;
            daemon.stop(Job::MayGoOn).await
        };
        tokio::time::timeout(Duration::from_secs(60), life).await?
    });
    let error = outcome.unwrap_err().to_string();
    assert!(error.contains("a bug in mfud") && error.contains("planted (src/daemon/tests.rs:"), "{error}");
    assert!(!socket.exists());
}
