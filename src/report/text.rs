//! A run, for a terminal.

use crate::ledger::RunView;
use crate::text::{Printable, percent};

/// A run's closing summary. It ends with a newline.
pub fn summary(view: &RunView) -> String {
    let mfu = view.total.figures.mfu.map_or("unknown".into(), percent);
    format!("{}: MFU {mfu}\n", Printable(&view.run))
}
