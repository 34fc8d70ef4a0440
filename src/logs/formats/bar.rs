//! tqdm's progress bar: ` 25%|██        | 10/40 [00:20<01:00,  2.00s/it]`.

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Bar {
    pub count: u64,
    pub total: u64,
    /// Since the bar began, in whole seconds.
    pub seconds: f64,
    /// Whether a description such as `Map:` stands before it.
    pub described: bool,
}

impl Bar {
    /// The rate is left unread: it is smoothed, and has two decimals. So is the drawing, which often arrives damaged.
    pub fn find(line: &str) -> Option<Bar> {
        let (drawing, times) = line.trim_end().strip_suffix(']')?.rsplit_once(" [")?;
        let (label, drawing) = drawing.split_once('%')?;
        let (count, total) = drawing.rsplit_once(' ')?.1.split_once('/')?;
        let mut elapsed = times.split_once('<')?.0.splitn(3, ':');
        let seconds = elapsed.try_fold(0.0, |sum, part| Some(sum * 60.0 + f64::from(part.parse::<u16>().ok()?)))?;
        let description = label.trim_end_matches(|c: char| c.is_ascii_digit()).trim_end().strip_suffix(':');
        Some(Bar {
            count: count.parse::<u32>().ok()?.into(),
            total: total.parse::<u32>().ok()?.into(),
            seconds,
            // A launcher's label ends in a digit or a bracket: `0:`, `[rank0]:`, `[1,0]<stderr>:`.
            described: description.is_some_and(|text| text.ends_with(|c: char| c.is_ascii_alphabetic() || c == ')')),
        })
    }
}
