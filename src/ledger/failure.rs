//! Which rank failed first, and of what.

use serde::Serialize;

use crate::protocol::Failure;

/// What a collective raises when a peer has gone, in lower case.
const SIGNS_OF_A_LOST_PEER: [&str; 6] = [
    "closed by peer",
    "reset by peer",
    "remote process exited",
    "distnetworkerror",
    "distbackenderror",
    "gloo/transport",
];

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct FirstFailure {
    /// `None` where only the exit code of the whole command is known.
    pub rank: Option<u32>,
    pub step: Option<u64>,
    pub time: f64,
    pub exception: Option<String>,
    pub message: Option<String>,
    pub location: Option<String>,
    pub exit_code: Option<i32>,
    /// All of it in a clause.
    pub summary: String,
}

impl FirstFailure {
    /// `said` is empty for a rank that went without a word.
    pub fn new(rank: Option<u32>, step: Option<u64>, time: f64, said: Failure) -> FirstFailure {
        let Failure { exception, message, location, exit_code } = said;
        let who = rank.map_or("the command".into(), |rank| format!("rank {rank}"));
        let summary = match (&exception, exit_code) {
            (Some(exception), _) => {
                let place = location.as_ref().map(|location| format!(" at {location}")).unwrap_or_default();
                let message = message.as_ref().map(|message| format!(": {message}")).unwrap_or_default();
                format!("{who} raised {exception}{place}{message}")
            }
            (None, Some(code)) => format!("{who} exited with code {code}"),
            (None, None) => format!("{who} disconnected in mid-run"),
        };
        FirstFailure { rank, step, time, exception, message, location, exit_code, summary }
    }

    /// The one of two to blame. A rank that raises may close its process group, and so fell its peers, before it reports.
    pub fn earlier(self, later: FirstFailure) -> FirstFailure {
        let (first, second) = if later.time < self.time { (later, self) } else { (self, later) };
        let explains = second.exception.is_some() && !second.follows_from_a_peer();
        if first.follows_from_a_peer() && explains { second } else { first }
    }

    /// The same between nodes, whose clocks may differ by more than the time between their failures.
    pub fn more_telling(self, other: FirstFailure) -> FirstFailure {
        let weight = |failure: &FirstFailure| (!failure.follows_from_a_peer(), failure.exception.is_some());
        match weight(&self).cmp(&weight(&other)) {
            std::cmp::Ordering::Greater => self,
            std::cmp::Ordering::Less => other,
            std::cmp::Ordering::Equal => self.earlier(other),
        }
    }

    /// Whether more is known than that a connection ended.
    pub fn has_a_cause(&self) -> bool {
        self.exception.is_some() || self.exit_code.is_some()
    }

    fn follows_from_a_peer(&self) -> bool {
        let mut texts = self.exception.iter().chain(&self.message).map(|text| text.to_lowercase());
        texts.any(|text| SIGNS_OF_A_LOST_PEER.iter().any(|sign| text.contains(sign)))
    }
}
