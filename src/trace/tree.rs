//! What ran inside what, and which operators stand for the work so that none is counted twice.
//!
//! The parents that the observer writes (`ctrl_deps`) are wrong from the first exception on, and a checkpoint ends each
//! recomputation with one. So nesting is taken from order: a node holds those of its thread that began after it and
//! ended before it.

use std::collections::{BTreeSet, HashMap};

use super::MAX_UNKNOWN;
use super::formulas::Work;
use super::recording::{Kind, Node};

/// All lists are indexed by a node's place in the recording, where a parent follows its children.
pub struct Tree {
    pub nodes: Vec<Node>,
    pub parents: Vec<Option<usize>>,
    /// The places, in the order in which the nodes began.
    pub begun: Vec<usize>,
    /// The work at or beneath each node.
    pub held: Vec<Held>,
    /// The node lies beneath an operator whose formula covers it.
    covered: Vec<bool>,
}

#[derive(Clone, Copy, Default)]
pub struct Held {
    pub operators: u32,
    /// The place of one of them.
    pub example: usize,
    pub flops: f64,
    has_subclass: bool,
    has_mode: bool,
}

impl Tree {
    pub fn new(nodes: Vec<Node>) -> Tree {
        let (mut parents, mut held) = (vec![None; nodes.len()], Vec::<Held>::with_capacity(nodes.len()));
        let mut orphans: HashMap<u64, Vec<usize>> = HashMap::new();
        for (place, node) in nodes.iter().enumerate() {
            let (orphans, mut beneath) = (orphans.entry(node.thread).or_default(), Held::default());
            while let Some(child) = orphans.pop_if(|child| nodes[*child].id > node.id) {
                parents[child] = Some(place);
                beneath.add(held[child], &nodes[child].kind);
            }
            orphans.push(place);
            held.push(beneath.under(place, &nodes));
        }
        let mut begun: Vec<_> = (0..nodes.len()).collect();
        begun.sort_by_key(|&place| nodes[place].id);
        let mut tree = Tree { covered: vec![false; nodes.len()], nodes, parents, begun, held };
        for place in (0..tree.nodes.len()).rev() {
            tree.covered[place] = tree.parents[place].is_some_and(|up| tree.covered[up] || tree.work(up).is_some());
        }
        tree
    }

    /// The work for which this node stands.
    pub fn work(&self, place: usize) -> Option<&Work> {
        let stands = self.held[place].operators == 1 && self.held[place].example == place && !self.covered[place];
        match &self.nodes[place].kind {
            Kind::Counted(work) if stands => Some(work),
            _ => None,
        }
    }

    /// If the node hands its work on to a tensor subclass, its own FLOPs over those that were run.
    pub fn shards(&self, place: usize) -> Option<f64> {
        let held = self.held[place];
        match &self.nodes[place].kind {
            Kind::Counted(work) if held.has_subclass && held.flops > 0.0 => Some(work.flops / held.flops),
            _ => None,
        }
    }

    pub fn unknown(&self) -> BTreeSet<String> {
        let mut names = BTreeSet::new();
        for (place, node) in self.nodes.iter().enumerate() {
            if let Kind::Unknown(name) = &node.kind
                && self.held[place].operators == 0
                && !self.held[place].has_mode
                && !self.covered[place]
                && names.len() < MAX_UNKNOWN
            {
                names.insert(name.to_string());
            }
        }
        names
    }
}

impl Held {
    fn add(&mut self, child: Held, kind: &Kind) {
        self.has_subclass |= matches!(kind, Kind::Subclass);
        self.has_mode |= matches!(kind, Kind::Mode);
        if child.operators > 0 {
            self.operators += child.operators;
            self.example = child.example;
            self.flops += child.flops;
            self.has_subclass |= child.has_subclass && matches!(kind, Kind::Counted(_));
            self.has_mode |= child.has_mode && matches!(kind, Kind::Counted(_));
        }
    }

    /// An operator's formula covers the operators that it is made of, as a convolution's covers products. But where
    /// Python takes over, only what that runs is work: a DTensor's local part, or nothing for a cached result.
    fn under(self, place: usize, nodes: &[Node]) -> Held {
        let inner = &nodes[self.example];
        let repeats = |outer: &Work| match &inner.kind {
            Kind::Counted(work) if (work.shape, work.flops) == (outer.shape, outer.flops) => {
                inner.sequence.is_some() || work.precision != outer.precision
            }
            _ => false,
        };
        match &nodes[place].kind {
            Kind::Counted(_) if self.has_mode || (self.has_subclass && self.operators > 0) => self,
            // Autocast calls an operator again. The inner call has the true precision, and makes the autograd node.
            Kind::Counted(work) if self.operators == 1 && repeats(work) => self,
            Kind::Counted(work) => Held { operators: 1, example: place, flops: work.flops, ..Held::default() },
            _ => self,
        }
    }
}
