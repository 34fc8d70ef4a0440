//! Gives each piece of work to a call, and folds backward operators and recomputation into their forward operator.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::mem::discriminant;

use super::formulas::Work;
use super::recomputation::{self, Signature};
use super::recording::Kind;
use super::tree::Tree;
use super::weights::Operands;
use super::{Shape, Term};

/// Takes the backward pass of calls that were made before the recording began, which is then left out.
const EARLIER_CALL: u32 = u32::MAX;

/// What a node inherits from those around it. Nodes are named by their place.
#[derive(Clone, Copy, Default)]
struct Context {
    call: u32,
    in_marker: bool,
    /// Inside an optimizer's step, or between a backward pass and the next call: a recording may begin inside a step.
    in_optimizer: bool,
    /// The innermost turn of the autograd engine.
    evaluate: Option<usize>,
    /// Inside that turn, one of PyTorch's operators ran with gradients on.
    takes_gradient: bool,
    /// Inside that turn, the innermost compiled or custom autograd function. It does not tell if gradients were on.
    function: Option<usize>,
    unfused: Option<usize>,
    /// The outermost operator that has a formula.
    operator: Option<usize>,
    shards: Option<f64>,
}

/// Links between the forward and the backward pass.
#[derive(Default)]
struct Graph {
    /// For a turn of the engine, the node that made its autograd node, or `None` if that was not recorded.
    makers: HashMap<usize, Option<usize>>,
    /// Nodes whose autograd node has run.
    differentiated: HashSet<usize>,
    /// Turns that built a graph for a later backward pass, as for a gradient penalty.
    builders: HashSet<usize>,
}

pub fn collect(tree: &Tree) -> (BTreeMap<u32, Vec<Term>>, Vec<Operands>) {
    let (contexts, graph) = survey(tree);
    let mut book = Book::new(tree, &contexts, &graph);
    for &place in &tree.begun {
        if let Some(work) = tree.work(place) {
            book.enter(place, work);
        }
    }
    let mut calls: BTreeMap<u32, Vec<Term>> = markers(tree).map(|call| (call, Vec::new())).collect();
    let mut operands: BTreeMap<u32, Vec<Operands>> = BTreeMap::new();
    book.operands
        .into_iter()
        .for_each(|(entry, own)| operands.entry(book.entries[entry].call).or_default().extend(own));
    for entry in book.entries {
        let visible = entry.term.flops * entry.visible_share;
        calls.entry(entry.call).or_default().push(Term { visible: visible.round(), ..entry.term });
    }
    calls.remove(&EARLIER_CALL);
    // Calls with the same tensors are one model's, and its weights must not stand in for others of their size.
    (calls, operands.into_values().collect::<BTreeSet<_>>().into_iter().flatten().collect())
}

fn markers(tree: &Tree) -> impl Iterator<Item = u32> {
    tree.begun.iter().filter_map(|&place| match tree.nodes[place].kind {
        Kind::Marker(call) => Some(call),
        _ => None,
    })
}

fn survey(tree: &Tree) -> (Vec<Context>, Graph) {
    let (mut contexts, mut graph) = (vec![Context::default(); tree.nodes.len()], Graph::default());
    let (mut latest_call, has_markers) = markers(tree).next().map_or((0, false), |first| (first, true));
    // Operators show the next autograd node's number until it is taken, so the last to show it made that node.
    let mut last_to_show = HashMap::new();
    let mut is_after_backward = false;
    for &place in &tree.begun {
        let node = &tree.nodes[place];
        let mut context = tree.parents[place].map_or_else(Context::default, |parent| contexts[parent]);
        match node.kind {
            Kind::Marker(call) => {
                // A reentrant checkpoint around a whole call begins before it, and makes its autograd node.
                if let Some(parent) = tree.parents[place].filter(|&parent| tree.nodes[parent].sequence.is_some()) {
                    (contexts[parent].call, contexts[parent].in_marker) = (call, true);
                }
                (latest_call, context.call, context.in_marker) = (call, call, true);
            }
            Kind::Optimizer => context.in_optimizer = true,
            Kind::Evaluate => {
                context = Context { call: context.call, in_marker: context.in_marker, ..Context::default() };
                context.evaluate = Some(place);
            }
            Kind::Backward => {
                let (turn, maker) = (*context.evaluate.get_or_insert(place), last_to_show.get(&node.sequence).copied());
                graph.makers.extend(node.sequence.map(|_| (turn, maker)));
                graph.differentiated.extend(maker);
                // A checkpoint runs the graph that it builds before its own turn ends.
                let builder = maker.and_then(|maker: usize| contexts[maker].evaluate);
                graph.builders.extend(builder.filter(|&builder| builder < place));
            }
            Kind::Unfused { .. } => context.unfused = Some(place),
            Kind::Counted(_) => {
                context.operator = context.operator.or(Some(place));
                context.shards = context.shards.or(tree.shards(place));
            }
            _ => {}
        }
        if node.sequence.is_some() && !matches!(node.kind, Kind::Backward | Kind::Evaluate) {
            last_to_show.insert(node.sequence, place);
            context.takes_gradient |= node.is_aten;
            context.function = if node.is_aten { context.function } else { Some(place) };
        }
        is_after_backward = !context.in_marker && (is_after_backward || context.evaluate.is_some());
        if !context.in_marker {
            context.in_optimizer |= is_after_backward && has_markers;
            context.call = latest_call;
        }
        contexts[place] = context;
    }
    (contexts, graph)
}

struct Entry {
    call: u32,
    term: Term,
    visible_share: f64,
}

/// Forward terms that look alike. They take turns at being the original of a recomputation.
#[derive(Default)]
struct Alike {
    entries: Vec<usize>,
    taken: usize,
}

struct Book<'a> {
    tree: &'a Tree,
    contexts: &'a [Context],
    graph: &'a Graph,
    /// Nodes whose autograd node has run, and all inside them.
    differentiated: HashSet<usize>,
    recomputed_in_function: HashSet<usize>,
    has_markers: bool,
    entries: Vec<Entry>,
    entry_of: HashMap<usize, usize>,
    /// Within a call, and under `None` within all.
    alike: HashMap<(Option<u32>, Signature), Alike>,
    /// By entry, for those that took part in a backward pass.
    operands: BTreeMap<usize, Vec<Operands>>,
}

impl<'a> Book<'a> {
    fn new(tree: &'a Tree, contexts: &'a [Context], graph: &'a Graph) -> Book<'a> {
        let mut differentiated = graph.differentiated.clone();
        let mut regions: HashMap<usize, recomputation::Region> = HashMap::new();
        for &place in &tree.begun {
            if tree.parents[place].is_some_and(|parent| differentiated.contains(&parent)) {
                differentiated.insert(place);
            }
            let (Some(work), context) = (tree.work(place), contexts[place]) else { continue };
            let maker = context.evaluate.and_then(|turn| *graph.makers.get(&turn)?);
            if let Some(region) = context.function {
                regions.entry(region).or_default().forward.push(work);
            } else if let Some(region) = maker.filter(|_| !context.takes_gradient) {
                regions.entry(region).and_modify(|region| region.backward.push((place, work)));
            }
        }
        let recomputed_in_function = regions.values().flat_map(recomputation::Region::recomputed).collect();
        let (entries, entry_of, alike, operands) = Default::default();
        let has_markers = markers(tree).next().is_some();
        Book {
            tree,
            contexts,
            graph,
            has_markers,
            differentiated,
            recomputed_in_function,
            entries,
            entry_of,
            alike,
            operands,
        }
    }

    fn enter(&mut self, place: usize, work: &Work) {
        let context = self.contexts[place];
        // The products of unfused attention share one term, which has the attention's shape and mask.
        let (owner, whole) = match context.unfused.map(|owner| (owner, &self.tree.nodes[owner].kind)) {
            Some((owner, Kind::Unfused { attention, has_projections }))
                if !has_projections || matches!(work.shape, Shape::Product { batch: 2.., .. }) =>
            {
                (owner, &**attention)
            }
            _ => (place, work),
        };
        let entry = match context.evaluate {
            None if context.in_optimizer && !context.in_marker && !self.differentiated.contains(&place) => return,
            None => self.forward(place, work, owner, whole),
            Some(turn) => match self.original(place, turn, owner, whole) {
                Some(entry) => {
                    self.entries[entry].term.recomputed += work.flops;
                    entry
                }
                None => self.backward(place, turn, work),
            },
        };
        self.entry_of.extend([(place, entry), (owner, entry)]);
        if self.differentiated.contains(&place) {
            // The outermost operator has a DTensor's global shape, as its gradient has.
            let outer = context.operator.filter(|_| context.shards.is_some()).map(|outer| &self.tree.nodes[outer].kind);
            let global = if let Some(Kind::Counted(global)) = outer { global } else { whole };
            self.operands.entry(entry).or_insert_with(|| Operands::of(global));
        } else if context.evaluate.is_some_and(|turn| self.graph.makers.get(&turn) == Some(&None)) {
            self.operands.entry(entry).or_insert_with(|| Operands::of_gradient(work));
        }
    }

    fn open(&mut self, call: u32, place: usize, work: &Work) -> usize {
        let (shape, precision, shards) = (work.shape, work.precision, self.contexts[place].shards);
        let term = Term { shape, flops: 0.0, visible: 0.0, backward: 0.0, recomputed: 0.0, precision, shards };
        self.entries.push(Entry { call, term, visible_share: work.visible_share });
        self.entries.len() - 1
    }

    fn forward(&mut self, place: usize, work: &Work, owner: usize, whole: &Work) -> usize {
        let context = self.contexts[place];
        let entry = self.entry_of.get(&owner).copied().unwrap_or_else(|| {
            let entry = self.open(context.call, place, whole);
            for call in [Some(context.call), None] {
                self.alike.entry((call, Signature::of(whole))).or_default().entries.push(entry);
            }
            entry
        });
        self.entries[entry].term.flops += work.flops;
        entry
    }

    fn maker(&self, turn: usize) -> Option<usize> {
        *self.graph.makers.get(&turn)?
    }

    /// The call of the forward operator whose autograd node has this turn.
    fn call_of(&self, turn: usize) -> u32 {
        let mut place = turn;
        // A checkpoint's nodes are made in the turn of another node. The limit is far above any real nesting.
        for _ in 0..8 {
            match self.contexts[place].evaluate.and_then(|turn| self.graph.makers.get(&turn)) {
                Some(&Some(maker)) => place = maker,
                Some(None) if self.has_markers => return EARLIER_CALL,
                _ => break,
            }
        }
        self.contexts[place].call
    }

    /// If this work in the backward pass is recomputation, the entry of the forward operator that it repeats.
    fn original(&mut self, place: usize, turn: usize, owner: usize, whole: &Work) -> Option<usize> {
        let context = self.contexts[place];
        if whole.is_backward || self.graph.builders.contains(&turn) {
            return None;
        }
        if !(context.takes_gradient || context.function.is_some() || self.recomputed_in_function.contains(&place)) {
            return None;
        }
        if let Some(&entry) = self.entry_of.get(&owner) {
            return Some(entry);
        }
        // A hook on a loss may repeat any call, as GradCache's does.
        let (call, signature) = (self.call_of(turn), Signature::of(whole));
        let is_on_loss = self.graph.makers.get(&turn).is_none_or(|maker| {
            maker.is_some_and(|maker| !self.contexts[maker].in_marker && self.contexts[maker].evaluate.is_none())
        });
        let own = Some(call).filter(|&call| !is_on_loss && self.alike.contains_key(&(Some(call), signature)));
        match self.alike.get_mut(&(own, signature)) {
            Some(alike) => {
                alike.taken += 1;
                Some(alike.entries[(alike.taken - 1) % alike.entries.len()])
            }
            None => context.takes_gradient.then(|| self.open(call, place, whole)),
        }
    }

    fn backward(&mut self, place: usize, turn: usize, work: &Work) -> usize {
        let partner = self.maker(turn).and_then(|maker| {
            let held = Some(self.tree.held[maker]).filter(|held| held.operators == 1)?;
            let forward = self.tree.work(held.example)?;
            // The backward pass of a custom function may do anything.
            let fits = discriminant(&forward.shape) == discriminant(&work.shape) && forward.precision == work.precision;
            self.entry_of.get(&held.example).copied().filter(|_| fits || self.tree.nodes[maker].is_aten)
        });
        let entry = partner.unwrap_or_else(|| self.open(self.call_of(turn), place, work));
        self.entries[entry].term.flops += work.flops;
        self.entries[entry].term.backward += work.flops;
        entry
    }
}
