//! Small statistics over windows.

pub fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<f64> = values.into_iter().collect();
    let count = Some(values.len()).filter(|count| *count > 0)?;
    let (lower, &mut middle, _) = values.select_nth_unstable_by(count / 2, f64::total_cmp);
    let other = lower.iter().copied().reduce(f64::max).filter(|_| count.is_multiple_of(2));
    Some(other.map_or(middle, |other| other.midpoint(middle)))
}

pub fn mean(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let (sum, count) = values.into_iter().fold((0.0, 0.0), |(sum, count), value| (sum + value, count + 1.0));
    super::tally::ratio(sum, count)
}
