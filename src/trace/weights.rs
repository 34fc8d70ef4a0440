//! Finds weights that got a gradient but entered no counted product, the sign of a kernel that a recording cannot see.
//!
//! A compiled step does not show where a tensor came from, so this goes by sizes. Each forward product can explain one
//! weight of as many elements as an operand. What is left explains weights that were cut, joined or padded.
//! So a weight that is used several times may hide an unseen one of its size.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use super::Shape;
use super::arguments::{Arguments, elements};
use super::formulas::Work;

/// The shapes in one forward product that may be a weight, the likelier first.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Operands {
    shapes: [Vec<u64>; 2],
    storage: Option<u64>,
}

impl Operands {
    pub fn of(work: &Work) -> Vec<Operands> {
        let with = |shapes| Operands { shapes, storage: work.storage };
        match work.shape {
            Shape::Product { batch, rows, inner, columns } if work.weights.is_empty() => {
                vec![with([vec![batch, inner, columns], vec![batch, rows, inner]])]
            }
            _ => work.weights.iter().map(|weight| with([weight.clone(), Vec::new()])).collect(),
        }
    }

    /// For a backward operator whose forward one was not recorded. A product's result may be a weight's gradient.
    pub fn of_gradient(work: &Work) -> Vec<Operands> {
        let mut operands = Operands::of(work);
        if let Shape::Product { batch, rows, columns, .. } = work.shape {
            operands.push(Operands { shapes: [vec![batch, rows, columns], Vec::new()], storage: work.storage });
        }
        operands
    }
}

pub const TABLE_USES: [&str; 3] = ["aten::add", "aten::index", "aten::exp"];

/// The shape of what may be a trained matrix that needs no product: positions that are added to each sample, biases
/// that are looked up, or the logarithms of a state space model's decay.
pub fn table(operator: &str, inputs: &Arguments) -> Option<Vec<u64>> {
    let first = inputs.shape(0)?;
    if operator != "aten::add" {
        return Some(first);
    }
    let second = inputs.shape(1).filter(|second| *second != first)?;
    [first, second].into_iter().min_by_key(|shape| (size(shape), shape.len()))
}

fn size(shape: &[u64]) -> u64 {
    elements(shape) as u64
}

/// The last two sizes, in rising order.
fn face(shape: &[u64]) -> Option<[u64; 2]> {
    shape.last_chunk().map(|&[rows, columns]| [rows.min(columns), rows.max(columns)])
}

pub fn unseen_share(
    matrices: &[Vec<u64>],
    gradients: &[Vec<u64>],
    operands: &[Operands],
    tables: &BTreeSet<Vec<u64>>,
) -> f64 {
    let mut products: BTreeMap<&[Vec<u64>; 2], u64> = BTreeMap::new();
    operands.iter().for_each(|operands| *products.entry(&operands.shapes).or_default() += 1);
    let mut unseen = trained(matrices, gradients);
    for side in 0..2 {
        let mut by_size: HashMap<u64, Vec<&mut u64>> = HashMap::new();
        products.iter_mut().for_each(|(shapes, count)| by_size.entry(size(&shapes[side])).or_default().push(count));
        unseen.retain(|matrix| {
            let Some(counts) = by_size.get_mut(&size(matrix)) else { return true };
            while counts.pop_if(|count| **count == 0).is_some() {}
            counts.last_mut().map(|count| **count -= 1).is_none()
        });
    }
    unseen.retain(|&matrix| !tables.contains(matrix));
    // Experts in a loop are one weight, of which only those that got tokens are used.
    let faces: HashSet<_> = operands.iter().filter_map(|operands| face(&operands.shapes[0])).collect();
    unseen.retain(|matrix| matrix.len() != 3 || !faces.contains(&face(matrix).unwrap_or_default()));

    // Cutting, joining and padding keep one side of a matrix. These are the spare elements by each of their sides.
    let whole: HashSet<_> = matrices.iter().map(|matrix| size(matrix)).collect();
    let mut spare: HashMap<u64, Vec<Piece>> = HashMap::new();
    for ([shape, _], count) in products.into_iter().filter(|&(_, count)| count > 0) {
        let piece =
            Piece { size: size(shape), is_whole: whole.contains(&size(shape)), left: elements(shape) * count as f64 };
        let sides: HashSet<_> = shape.iter().filter(|&&side| side > 1).collect();
        sides.into_iter().for_each(|&side| spare.entry(side).or_default().push(piece));
    }
    let missing = unseen.iter().fold(0.0, |sum, matrix| sum + explain(matrix, &mut spare));
    let all: f64 = matrices.iter().map(|matrix| elements(matrix)).sum();
    if all > 0.0 && all.is_finite() { missing / all } else { 0.0 }
}

#[derive(Clone, Copy)]
struct Piece {
    size: u64,
    /// It has the size of a weight, so it is no join of several: that weight was only used again.
    is_whole: bool,
    left: f64,
}

/// Takes spare elements for the matrix, and returns how many are still missing.
fn explain(matrix: &[u64], spare: &mut HashMap<u64, Vec<Piece>>) -> f64 {
    const MAX_TRIED: usize = 256;
    let mut missing = elements(matrix);
    for side in matrix {
        for piece in spare.get_mut(side).into_iter().flatten().take(MAX_TRIED) {
            if !piece.is_whole || (piece.size < size(matrix) && size(matrix).is_multiple_of(piece.size)) {
                let taken = piece.left.min(missing);
                (piece.left, missing) = (piece.left - taken, missing - taken);
            }
        }
    }
    missing
}

/// The matrices that got a gradient. One that begins with a size of 1,
/// such as learnt positions, is added to a batch and not multiplied.
fn trained<'a>(matrices: &'a [Vec<u64>], gradients: &[Vec<u64>]) -> Vec<&'a [u64]> {
    let mut left: HashMap<u64, u64> = HashMap::new();
    gradients.iter().for_each(|gradient| *left.entry(size(gradient)).or_default() += 1);
    let mut has_gradient =
        |matrix: &[u64]| left.get_mut(&size(matrix)).filter(|left| **left > 0).map(|left| *left -= 1).is_some();
    matrices
        .iter()
        .map(Vec::as_slice)
        .filter(|matrix| !matches!(matrix, [1, _, _, ..]) && has_gradient(matrix))
        .collect()
}
