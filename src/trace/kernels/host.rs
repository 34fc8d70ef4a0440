//! What the host was in the middle of, when it launched a kernel.

use std::collections::HashMap;

use super::operator_names::Role;
use super::reader::{Call, Operator, Trace};
use super::spans::{Span, Spans};

/// Operators nest far less deeply.
const MAX_DEPTH: usize = 256;

/// What an operator has from those around it. Numbers are places in the trace's operators.
#[derive(Clone, Copy, Default)]
pub struct Context {
    parent: Option<u32>,
    /// The outermost operator with a count of FLOPs.
    pub product: Option<u32>,
    /// The outermost of PyTorch's own operators, which is the one that the user's code called.
    pub called: Option<u32>,
    pub collective: Option<u32>,
    pub in_backward: bool,
    pub in_optimizer: bool,
    pub is_recomputed: bool,
    pub in_unfused_attention: bool,
}

pub struct Host<'a> {
    pub trace: &'a Trace,
    contexts: Vec<Context>,
}

/// Puts the events in the order that [`Host`] needs: each operator after those around it.
pub fn sort(trace: &mut Trace) {
    let order = |a: Span, b: Span| a.start.total_cmp(&b.start).then(b.end.total_cmp(&a.end));
    trace.operators.sort_by(|a, b| a.thread.cmp(&b.thread).then(order(a.span, b.span)));
    trace.calls.sort_unstable_by_key(|call| call.correlation);
    trace.activities.sort_unstable_by(|a, b| order(a.span, b.span));
}

impl<'a> Host<'a> {
    pub fn new(trace: &'a Trace) -> Host<'a> {
        let mut host = Host { trace, contexts: Vec::with_capacity(trace.operators.len()) };
        let attention = host.unfused_attention();
        let mut recomputes = false;
        for (place, operator) in (0..).zip(&trace.operators) {
            let parent = host.enclosing(place as usize, operator.thread, operator.span.start);
            let mut context = Context { parent, ..parent.map(|at| host.contexts[at as usize]).unwrap_or_default() };
            let name = trace.operator_names.get(operator.name);
            // In a backward pass, PyTorch's own operators have a number only while gradients are on again.
            context.is_recomputed |= context.in_backward && name.is_aten && operator.sequence.is_some();
            context.called = context.called.or(name.is_aten.then_some(place));
            context.in_unfused_attention |=
                attention.get(&operator.thread).is_some_and(|spans| spans.holds(operator.span.start));
            match name.role {
                // A reentrant checkpoint runs a backward pass inside another.
                Role::Backward => context = Context { parent, in_backward: true, ..Context::default() },
                Role::Optimizer => context.in_optimizer = true,
                Role::Layer => recomputes |= context.is_recomputed,
                Role::Collective => context.collective = Some(place),
                Role::Product { .. } if operator.detail.is_some_and(|it| trace.products.get(it).is_some()) => {
                    context.product.get_or_insert(place);
                }
                _ => {}
            }
            host.contexts.push(context);
        }
        // Gradients are also on in a backward pass that is itself differentiated, which repeats no layer.
        host.contexts.iter_mut().for_each(|context| context.is_recomputed &= recomputes);
        host.mark_gradients_of_attention();
        host
    }

    pub fn role(&self, operator: &Operator) -> Role {
        self.trace.operator_names.get(operator.name).role
    }

    pub fn operator(&self, place: u32) -> &'a Operator {
        &self.trace.operators[place as usize]
    }

    pub fn name(&self, place: u32) -> &'a str {
        &self.trace.operator_names.get(self.operator(place).name).text
    }

    pub fn with_role(&self, role: Role) -> impl Iterator<Item = &'a Operator> {
        self.trace.operators.iter().filter(move |operator| self.role(operator) == role)
    }

    pub fn spans(&self, role: Role) -> Spans {
        self.with_role(role).map(|operator| operator.span).collect()
    }

    pub fn launch(&self, correlation: Option<u32>) -> Option<&'a Call> {
        let place = self.trace.calls.binary_search_by_key(&Some(correlation?), |call| call.correlation).ok()?;
        self.trace.calls.get(place)
    }

    pub fn context(&self, call: &Call) -> Context {
        let key = (call.thread, call.span.start);
        let before = self.trace.operators.partition_point(|operator| (operator.thread, operator.span.start) <= key);
        let operator = self.enclosing(before, call.thread, call.span.start);
        operator.map(|place| self.contexts[place as usize]).unwrap_or_default()
    }

    /// Of the first `count` operators, the innermost that is running on this thread at this time.
    fn enclosing(&self, count: usize, thread: u32, time: f64) -> Option<u32> {
        let last = (count as u32).checked_sub(1).filter(|&last| self.operator(last).thread == thread);
        let mut outwards = std::iter::successors(last, |&place| self.contexts[place as usize].parent).take(MAX_DEPTH);
        outwards.find(|&place| time < self.operator(place).span.end)
    }

    /// By thread: PyTorch's fallback, and what models write out as a batched product, a softmax and another product.
    fn unfused_attention(&self) -> HashMap<u32, Spans> {
        let in_thread = |operators: &[Operator]| {
            let (mut found, mut scores, mut has_softmax) = (Vec::new(), None::<Span>, false);
            for operator in operators {
                match self.role(operator) {
                    Role::MathAttention => found.push(operator.span),
                    Role::Softmax => has_softmax = true,
                    Role::Product { is_batched } => {
                        let first = scores.filter(|_| is_batched && has_softmax);
                        found.extend(first.map(|first| Span { start: first.start, end: operator.span.end }));
                        (scores, has_softmax) = (is_batched.then_some(operator.span), false);
                    }
                    _ => {}
                }
            }
            (operators[0].thread, found.into_iter().collect())
        };
        self.trace.operators.chunk_by(|a, b| a.thread == b.thread).map(in_thread).collect()
    }

    /// A backward node has the number of the last forward operator with that number, which made it.
    fn mark_gradients_of_attention(&mut self) {
        let mut made_in_attention = HashMap::new();
        for (operator, context) in self.trace.operators.iter().zip(&self.contexts) {
            if let Some(sequence) = operator.sequence.filter(|_| !context.in_backward)
                && (context.in_unfused_attention || made_in_attention.contains_key(&sequence))
            {
                made_in_attention.insert(sequence, context.in_unfused_attention);
            }
        }
        for (place, operator) in self.trace.operators.iter().enumerate() {
            self.contexts[place].in_unfused_attention |= match self.contexts[place] {
                _ if self.role(operator) == Role::Backward => {
                    operator.sequence.is_some_and(|sequence| made_in_attention.get(&sequence) == Some(&true))
                }
                Context { in_backward: true, parent: Some(at), .. } => self.contexts[at as usize].in_unfused_attention,
                _ => false,
            };
        }
    }
}
