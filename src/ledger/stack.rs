//! A Python stack, and what it says of the rank that it is from.

use std::fmt;

use serde::{Deserialize, Serialize};

const PACKAGE_FOLDERS: [&str; 2] = ["/site-packages/", "/dist-packages/"];
const CLIENT_FILES: [&str; 3] = ["/mfud/_", "/mfud/inject/", "/mfud/integrations/"];
const COMMUNICATION_FILES: [&str; 5] = [
    "torch/distributed/distributed_c10d.py",
    "torch/distributed/_functional_collectives.py",
    "torch/nn/parallel/distributed.py",
    "torch/distributed/fsdp/",
    "deepspeed/comm/",
];

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Frame {
    pub file: String,
    pub line: u32,
    pub function: String,
}

/// The innermost frame comes first. A rank that was asked and gave no answer has none.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Stack(pub Vec<Frame>);

impl Frame {
    fn is_the_clients(&self) -> bool {
        CLIENT_FILES.iter().any(|mark| self.file.contains(mark))
    }

    fn is_the_users(&self) -> bool {
        let of_python = self.file.contains("/lib/python") || self.file.starts_with("<frozen");
        !of_python && !self.is_the_clients() && !PACKAGE_FOLDERS.iter().any(|folder| self.file.contains(folder))
    }
}

/// A package's file has its path within the package's folder, and any other only its name.
impl fmt::Display for Frame {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let split = PACKAGE_FOLDERS.iter().chain(&["/"]).find_map(|folder| self.file.rsplit_once(folder));
        write!(f, "{}:{} in {}", split.map_or(&*self.file, |(_, file)| file), self.line, self.function)
    }
}

impl Stack {
    pub fn lines(&self) -> Vec<String> {
        self.frames().map(Frame::to_string).collect()
    }

    /// The innermost line of the user's own code, or else of any.
    pub fn location(&self) -> Option<String> {
        self.frames().find(|frame| frame.is_the_users()).or(self.frames().next()).map(Frame::to_string)
    }

    /// The call in which it may be waiting for its peers. Gradients are reduced during `backward`.
    pub fn waits_in(&self) -> Option<&str> {
        let frame = self.frames().find(|frame| !frame.file.ends_with("torch/_ops.py"))?;
        if frame.file.contains("torch/autograd/") && frame.function.ends_with("backward") {
            return Some("backward");
        }
        let communicates = COMMUNICATION_FILES.iter().any(|file| frame.file.contains(file));
        (communicates || frame.file.contains("torch/cuda/") && frame.function == "synchronize")
            .then_some(&frame.function)
    }

    /// The part of the step that it is in. The outermost sign decides, since generation calls `forward`, and so may a loader.
    pub fn part(&self) -> Option<&'static str> {
        self.0
            .iter()
            .rev()
            .find_map(|frame| match &*frame.function {
                _ if frame.file.contains("torch/utils/data/") => Some("data"),
                "iterate" | "_time_fetch" if frame.is_the_clients() => Some("data"),
                "generate" => Some("generation"),
                "backward" => Some("backward"),
                "forward" => Some("forward"),
                _ => None,
            })
            // An optimizer may run the whole step as its closure.
            .or_else(|| self.0.iter().any(|frame| frame.file.contains("torch/optim/")).then_some("optimizer"))
    }

    fn frames(&self) -> impl Iterator<Item = &Frame> {
        self.0.iter().filter(|frame| !frame.is_the_clients())
    }
}
