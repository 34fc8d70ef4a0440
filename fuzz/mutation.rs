//! Changes that keep an input readable. Nearly every change of bytes breaks its syntax, and stops at the parser.

use std::ops::Range;

use fastrand::Rng;

/// Values at the edges of the limits, and of the types that hold them.
const EDGES: &str = "0 1 2 3 -1 0.5 1e-9 1e-300 5e-324 1024 65536 4194304 16777216 4294967295 4294967296 1e10 1e12 \
                     999999999999999 9007199254740992 18446744073709551615 1e30 1e308 null";

/// As libFuzzer asks of a mutator: changes the first `size` bytes of `data`, and returns their new number.
pub fn mutate(data: &mut [u8], size: usize, max_size: usize, seed: u32) -> usize {
    let random = &mut Rng::with_seed(seed.into());
    let mut input = data[..size].to_vec();
    let changed = match random.u8(..8) {
        0..4 => change_number(&mut input, random),
        4 => move_piece(&mut input, b'\n', random),
        5 => move_piece(&mut input, b',', random),
        _ => None,
    };
    if changed.is_none() || input.len() > max_size {
        return libfuzzer_sys::fuzzer_mutate(data, size, max_size);
    }
    data[..input.len()].copy_from_slice(&input);
    input.len()
}

/// Replaces a number by an edge, or by another of the input.
fn change_number(input: &mut Vec<u8>, random: &mut Rng) -> Option<()> {
    let number = |random: &mut Rng| {
        let at = random.choice((0..input.len()).filter(|&at| input[at].is_ascii_digit()).collect::<Vec<_>>())?;
        Some(around(input, at, |byte| !byte.is_ascii_digit() && !b".e".contains(&byte)))
    };
    let (old, other) = (number(random)?, number(random)?);
    let edge = random.choice(EDGES.split(' ').collect::<Vec<_>>())?;
    let new = if random.u8(..4) == 0 { input[other].to_vec() } else { edge.into() };
    input.splice(old, new);
    Some(())
}

/// Replaces a line or a field by another, puts another in front of it, or deletes it.
fn move_piece(input: &mut Vec<u8>, separator: u8, random: &mut Rng) -> Option<()> {
    let mut pieces: Vec<_> = input.split(|&byte| byte == separator).collect();
    let (at, other) = (random.usize(..pieces.len()), *random.choice(&pieces)?);
    match random.u8(..3) {
        0 => pieces[at] = other,
        1 => pieces.insert(at, other),
        _ => _ = pieces.remove(at),
    }
    *input = pieces.join(&separator);
    Some(())
}

/// The stretch around `at` that holds no boundary.
fn around(input: &[u8], at: usize, is_boundary: fn(u8) -> bool) -> Range<usize> {
    let start = input[..at].iter().rposition(|&byte| is_boundary(byte)).map_or(0, |before| before + 1);
    start..at + input[at..].iter().take_while(|&&byte| !is_boundary(byte)).count()
}
