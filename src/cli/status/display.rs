//! Lays an overview out as lines of text.

use std::collections::BTreeSet;

use crate::page::overview::{Cost, Entry, Figure, Incident, Notice, Overview, Point, Scope, Share, Sheet, Table};
use crate::text::{Printable, grouped, percent, table_with_names};

const NO_RUN: &str = "No run is reporting. Add `mfud.Tracker` to a training loop, or try `mfud run` or `mfud demo`.";
const LEVELS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
const SPARKS: usize = 72;
const REGRESSIONS_LISTED: usize = 4;

type Lines = Vec<String>;

pub struct Style {
    pub explain: bool,
    pub all: bool,
}

impl Style {
    /// It ends with a newline.
    pub fn overview(&self, overview: &Overview) -> String {
        let mut sections = vec![overview.notices.iter().map(notice).collect(), runs(&overview.runs)];
        sections.extend(overview.sheets.iter().flat_map(|sheet| self.sheet(sheet)));
        sections.push(self.table("Devices", &overview.devices));
        let printed = |lines: &Lines| lines.iter().map(|line| format!("{}\n", Printable(line))).collect::<String>();
        sections.iter().filter(|lines| !lines.is_empty()).map(printed).collect::<Vec<_>>().join("\n")
    }

    fn sheet(&self, sheet: &Sheet) -> [Lines; 10] {
        let simulated = if sheet.simulated { " (simulated)" } else { "" };
        let first = sheet.scopes.first();
        [
            vec![format!("{}{simulated}: {}", sheet.run, sheet.state), sheet.setup.join(", ")],
            [&sheet.verdict].into_iter().chain(&sheet.notices).map(notice).collect(),
            first.map(|scope| sparkline(&scope.series.points)).unwrap_or_default(),
            figures(&sheet.scopes),
            first.filter(|_| self.explain).map(explanations).unwrap_or_default(),
            shares("Where the peak went", &sheet.scopes, |scope| &scope.breakdown),
            shares("Where the step went", &sheet.scopes, |scope| &scope.parts),
            findings(&sheet.findings),
            self.regressions(&sheet.regressions),
            self.table("Ranks", &sheet.ranks),
        ]
    }

    fn regressions(&self, regressions: &[Incident]) -> Lines {
        let hidden = if self.all { 0 } else { regressions.len().saturating_sub(REGRESSIONS_LISTED) };
        let listed = regressions[hidden..].iter().map(|it| format!("  {} ({}): {}", it.title, it.outcome, it.summary));
        let title = (!regressions.is_empty()).then(|| "Regressions".into());
        title.into_iter().chain(listed).chain(omission(hidden)).collect()
    }

    fn table(&self, title: &str, table: &Table) -> Lines {
        if table.rows.is_empty() {
            return Vec::new();
        }
        let shown = table.rows.iter().filter(|row| row.featured || self.all);
        let rows: Vec<_> = shown.map(|row| row.cells.iter().map(|cell| or_dash(&cell.text)).collect()).collect();
        let hidden = table.rows.len() - rows.len();
        let lines = columns(table.header.clone(), rows, 2).into_iter().map(|line| format!("  {line}"));
        [format!("{title}: {}", table.caption)].into_iter().chain(lines).chain(omission(hidden)).collect()
    }
}

fn notice(notice: &Notice) -> String {
    format!("{}: {}", notice.title, notice.text)
}

fn omission(hidden: usize) -> Option<String> {
    (hidden > 0).then(|| format!("  and {} more, which --all lists", grouped(hidden as u64)))
}

fn or_dash(text: &Option<String>) -> String {
    text.clone().unwrap_or_else(|| "-".into())
}

fn runs(runs: &[Entry]) -> Lines {
    match runs {
        [] => vec![NO_RUN.into()],
        [_] => Vec::new(),
        _ => {
            let rows = runs.iter().map(|entry| vec![entry.run.clone(), entry.remark.clone(), or_dash(&entry.mfu)]);
            columns(["Run (see one with --run)", "State", "MFU"].map(String::from).into(), rows.collect(), 2)
        }
    }
}

/// From zero to the highest of the latest points, like the page's chart.
fn sparkline(points: &[Point]) -> Lines {
    let points = &points[points.len().saturating_sub(SPARKS)..];
    let values = || points.iter().filter_map(|point| point.mfu);
    let (Some(lowest), Some(highest), [first, .., last]) =
        (values().reduce(f64::min), values().reduce(f64::max), points)
    else {
        return Vec::new();
    };
    let level = |mfu: f64| LEVELS[((mfu / highest * 8.0).round() as usize).clamp(1, 8) - 1];
    let (from, to) = (grouped(first.step), grouped(last.step));
    vec![
        format!("MFU from step {from} to {to}: {} to {}", percent(lowest), percent(highest)),
        points.iter().map(|point| point.mfu.map_or(' ', level)).collect(),
    ]
}

/// A row for each name, with a column for each scope. Rows without any value are left out.
fn by_scope(title: &str, scopes: &[Scope], names: Vec<&str>, value: impl Fn(&Scope, &str) -> Option<String>) -> Lines {
    let row = |name: &str| {
        let values: Vec<_> = scopes.iter().map(|scope| value(scope, name)).collect();
        let cells = || [format!("  {name}")].into_iter().chain(values.iter().map(or_dash)).collect();
        values.iter().any(Option::is_some).then(cells)
    };
    let mut seen = BTreeSet::new();
    let rows: Vec<_> = names.into_iter().filter(|name| seen.insert(*name)).filter_map(row).collect();
    let header = [title.into()].into_iter().chain(scopes.iter().map(|scope| scope.name.clone()));
    if rows.is_empty() { Vec::new() } else { columns(header.collect(), rows, 1) }
}

fn figures(scopes: &[Scope]) -> Lines {
    let names = scopes.iter().flat_map(|scope| &scope.figures).map(|figure| figure.name.as_str());
    by_scope("Figures", scopes, names.collect(), |scope, name| {
        scope.figures.iter().find(|figure| figure.name == name)?.value.clone()
    })
}

fn shares(title: &str, scopes: &[Scope], of: fn(&Scope) -> &Vec<Share>) -> Lines {
    // The whole run has every share that its last window has, and so gives the order.
    let fullest = scopes.iter().map(of).max_by_key(|shares| shares.len());
    let names = fullest.into_iter().flatten().map(|share| share.name.as_str());
    by_scope(title, scopes, names.collect(), |scope, name| {
        let share = of(scope).iter().find(|share| share.name == name)?.share;
        (share != 0.0).then(|| format!("{:.1}%", 100.0 * share))
    })
}

fn findings(findings: &[Cost]) -> Lines {
    let lines = |it: &Cost| [format!("  {} ({}): {}", it.title, it.share, it.summary), format!("    {}", it.advice)];
    let title = (!findings.is_empty()).then(|| "Findings".into());
    title.into_iter().chain(findings.iter().flat_map(lines)).collect()
}

fn explanations(scope: &Scope) -> Lines {
    let explain = |Figure { name, value, meaning, formula, inputs }: &Figure| {
        let term = |text: &str| if text.contains(['×', '+']) { format!("({text})") } else { text.into() };
        let fractions = [formula, inputs].into_iter().flatten();
        let steps = fractions.map(|[top, bottom]| format!("{} / {}", term(top), term(bottom))).chain(value.clone());
        [format!("  {name}: {meaning}")].into_iter().chain(steps.map(|step| format!("    = {step}"))).collect::<Lines>()
    };
    let title = format!("{}, worked out", scope.name);
    [title].into_iter().chain(scope.figures.iter().flat_map(explain)).collect()
}

fn columns(header: Vec<String>, rows: Vec<Vec<String>>, names: usize) -> Lines {
    let printable = |cells: Vec<String>| cells.iter().map(|cell| Printable(cell).to_string()).collect::<Vec<_>>();
    table_with_names(names, &printable(header), rows.into_iter().map(printable)).lines().map(String::from).collect()
}
