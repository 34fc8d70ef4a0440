//! A figure over many windows, with how far their scatter leaves it open.

use super::windows::WindowSums;
use crate::ledger::Fraction;

const BATCHES: usize = 10;
/// The 97.5th percentile of Student's t for 3 to 10 batches.
const T: [f64; 8] = [4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262];

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Estimate {
    pub value: Option<f64>,
    /// Half the width of the 95% confidence interval. It needs three windows.
    pub margin: Option<f64>,
}

impl Estimate {
    /// By batch means: neighbouring windows are correlated, and tenths of a run much less so.
    pub fn of(windows: &[&WindowSums], figure: fn(&WindowSums) -> Fraction) -> Estimate {
        let windows: Vec<_> = windows.iter().filter(|window| figure(window).value().is_some()).collect();
        let count = windows.len().min(BATCHES);
        let batch = |i: usize| &windows[i * windows.len() / count..(i + 1) * windows.len() / count];
        let batches: Vec<_> = (0..count).map(|i| Fraction::sum(batch(i).iter().map(|window| figure(window)))).collect();
        let whole = Fraction::sum(batches.iter().copied());
        let margin = whole.value().zip(count.checked_sub(3)).map(|(value, at)| {
            let squares: f64 = batches.iter().map(|batch| (batch.top - value * batch.bottom).powi(2)).sum();
            T[at] * (squares * count as f64 / (count - 1) as f64).sqrt() / whole.bottom
        });
        Estimate { value: whole.value(), margin }
    }

    /// This over `base`. Their errors are taken as independent.
    pub fn over(self, base: Estimate) -> Estimate {
        let value = self.value.zip(base.value).and_then(|(top, bottom)| Fraction { top, bottom }.value());
        let margin = || Some(self.margin?.hypot(value? * base.margin?) / base.value?);
        Estimate { value, margin: margin() }
    }
}
