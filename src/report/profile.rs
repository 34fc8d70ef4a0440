//! The words and tables of a profile, which the terminal and the HTML file share.

use std::fmt::Write;

use crate::text::units::{brief, counted, significant};
use crate::text::{self, Printable, percent};
use crate::trace::kernels::{Change, Changes, Partition, Profile, RankProfile, Rate};

/// With more ranks, the table shows those that communicate least and most.
const MAX_RANK_ROWS: usize = 16;
/// In a terminal.
const MAX_CELL_BYTES: usize = 56;

/// Its cells may hold text from a trace, as it was read.
pub struct Table {
    pub title: String,
    pub header: Vec<&'static str>,
    /// How many columns, from the left, hold names and not figures.
    pub names: usize,
    pub rows: Vec<Vec<String>>,
}

/// The rank whose kernels are shown: the late one, or else the first that has any.
pub fn shown_rank(profile: &Profile) -> Option<&RankProfile> {
    let mut known = profile.ranks.iter().filter(|rank| rank.traced.is_some());
    known.clone().find(|rank| Some(rank.rank) == profile.late_rank).or_else(|| known.next())
}

/// As in `Rank 0, NVIDIA H200, 3 steps`.
pub fn heading(rank: &RankProfile) -> String {
    let steps = rank.steps.map(|steps| counted(steps.into(), "step"));
    let parts = [Some(format!("Rank {}", rank.rank)), rank.device.clone(), steps];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

/// As in `A step takes 90 ms: 77 ms compute, 13 ms idle.`
pub fn verdict(rank: &RankProfile) -> String {
    let Some(step) = rank.best_step() else {
        return format!(
            "What the device did is unknown, since {}.",
            rank.unknown.as_deref().unwrap_or("it has no trace")
        );
    };
    let subject = match (rank.step, rank.steps) {
        (Some(_), _) => "A step",
        (None, Some(_)) => "A traced step",
        (None, None) => "The trace",
    };
    let parts = step.parts().into_iter().filter(|(_, seconds)| *seconds > 0.0);
    let parts: Vec<_> = parts.map(|(title, seconds)| format!("{} {title}", brief(seconds))).collect();
    format!("{subject} takes {}: {}.", brief(step.seconds()), parts.join(", "))
}

/// The profile's own notes, and one on ranks without kernels beside others that have some.
pub fn notes(profile: &Profile) -> Vec<String> {
    let unknown: Vec<_> = profile.ranks.iter().filter(|rank| rank.traced.is_none()).collect();
    let note = unknown.first().filter(|_| profile.ranks.len() > 1).map(|first| {
        let ranks: Vec<_> = unknown.iter().map(|rank| rank.rank).collect();
        format!("For {}: {}", text::ranks_named(&ranks), verdict(first))
    });
    note.into_iter().chain(profile.notes.iter().cloned()).collect()
}

pub fn tables(profile: &Profile) -> Vec<Table> {
    let Some(rank) = shown_rank(profile) else { return Vec::new() };
    let all: f64 = rank.kernels.values().sum();
    let timed = |seconds: f64| [brief(seconds), percent(seconds / all)];
    let mut classes: Vec<_> = rank.kernels.iter().collect();
    classes.sort_by(|a, b| b.1.total_cmp(a.1));
    let classes = classes.iter().map(|(class, seconds)| [&[class.title().into()][..], &timed(**seconds)].concat());
    let kernels = rank.largest.iter().map(|it| {
        let own = [
            it.name.clone(),
            it.class.title().into(),
            it.operator.as_deref().map(plain).unwrap_or_default().into(),
            significant(it.calls),
        ];
        [&own[..], &timed(it.seconds)].concat()
    });
    let rates = rank.rates.iter().chain(rank.products.iter().take(6)).filter(|rate| rate.seconds > all / 1000.0);
    let of = if profile.ranks.len() > 1 { format!(" on rank {}", rank.rank) } else { String::new() };
    let table = |title: &str, header: &[&'static str], names, rows| Table {
        title: format!("{title}{of}"),
        header: header.into(),
        names,
        rows,
    };
    let tables = [
        ranks(profile),
        table("Kernel time of a step", &["Class", "Time", "Share"], 1, classes.collect()),
        table("Largest kernels", &["Kernel", "Class", "Operator", "Calls", "Time", "Share"], 3, kernels.collect()),
        table(
            "Rates of the products",
            &["Products", "Precision", "Calls", "Time", "TFLOP/s", "Of peak"],
            2,
            rates.map(rate).collect(),
        ),
    ];
    tables.into_iter().filter(|table| !table.rows.is_empty()).collect()
}

fn plain(operator: &str) -> &str {
    operator.trim_start_matches("aten::").trim_start_matches("_scaled_dot_product_")
}

fn rate(rate: &Rate) -> Vec<String> {
    let name = match (&rate.operator, &rate.shape) {
        (Some(operator), Some(shape)) => format!("{} {shape}", plain(operator)),
        _ => format!("Counted {}", rate.class.title()),
    };
    vec![
        name,
        rate.precision.clone().unwrap_or_default(),
        significant(rate.calls),
        brief(rate.seconds),
        significant(rate.flops_per_second / 1e12),
        rate.peak_flops_per_second.map_or("-".into(), |peak| percent(rate.flops_per_second / peak)),
    ]
}

fn ranks(profile: &Profile) -> Table {
    let known = profile.ranks.iter().filter(|_| profile.ranks.len() > 1);
    let mut ranks: Vec<(&RankProfile, Partition)> = known.filter_map(|rank| Some((rank, rank.traced_step?))).collect();
    let mut title = "A traced step on each rank".to_owned();
    if ranks.len() > MAX_RANK_ROWS {
        title =
            format!("A traced step on the {MAX_RANK_ROWS} of {} ranks that communicate least and most", ranks.len());
        ranks.sort_by(|a, b| a.1.exposed_communication.total_cmp(&b.1.exposed_communication));
        ranks.drain(MAX_RANK_ROWS / 2..ranks.len() - MAX_RANK_ROWS / 2);
    }
    let row = |(rank, step): (&RankProfile, Partition)| {
        let late = if profile.late_rank == Some(rank.rank) { " (late)" } else { "" };
        let [compute, communication, copies, idle] = step.parts().map(|(_, seconds)| brief(seconds));
        let waiting = rank.waiting_for_peers.map_or("-".into(), brief);
        vec![format!("{}{late}", rank.rank), brief(step.seconds()), compute, communication, waiting, copies, idle]
    };
    let header = vec!["Rank", "Step", "Compute", "Communication", "Of it waiting", "Copies", "Idle"];
    Table { title, header, names: 1, rows: ranks.into_iter().map(row).collect() }
}

/// A sentence or three on the whole, and the table of what changed.
pub fn changes(changes: &Changes) -> (String, Table) {
    let signed = |change: &Change| {
        format!("{}{}", if change.seconds() < 0.0 { "-" } else { "+" }, brief(change.seconds().abs()))
    };
    let Change { before, after, .. } = changes.step;
    let step = if changes.untraced { "A step" } else { "A traced step" };
    let mut summary = format!("{step} went from {} to {}.", brief(before), brief(after));
    let causes = changes.classes.first().filter(|_| changes.parts.iter().any(|part| part.name != "idle"));
    match causes {
        Some(class) => _ = write!(summary, " Of the kernels, {} changed most: {}.", spaced(class), signed(class)),
        None => summary += " The kernels take as long as before.",
    }
    for (title, kinds) in [("New", &changes.new_findings), ("Gone", &changes.gone_findings)] {
        if !kinds.is_empty() {
            let kinds: Vec<_> = kinds.iter().map(|kind| kind.title().to_lowercase()).collect();
            _ = write!(summary, " {title}: {}.", kinds.join(", "));
        }
    }
    let lists = [("part", &changes.parts), ("class", &changes.classes), ("kernel", &changes.kernels)];
    let rows = lists.into_iter().flat_map(|(kind, list)| {
        list.iter().map(move |it| {
            let name = if kind == "kernel" { it.name.clone() } else { spaced(it) };
            vec![kind.into(), name, brief(it.before), brief(it.after), signed(it)]
        })
    });
    let header = vec!["Kind", "Name", "Baseline", "Now", "Change"];
    (summary, Table { title: "Changes in a step".into(), header, names: 2, rows: rows.collect() })
}

fn spaced(change: &Change) -> String {
    change.name.replace('_', " ")
}

/// For a terminal. The verdict and the findings come first.
pub fn describe(profile: &Profile, compared: Option<&Changes>) -> String {
    let mut blocks = Vec::new();
    let lines =
        |lines: Vec<String>| lines.iter().map(|line| Printable(line).to_string()).collect::<Vec<_>>().join("\n");
    let table = |table: Table| {
        let shown = |cell: &String| Printable(&text::shortened(cell, MAX_CELL_BYTES)).to_string();
        let rows = table.rows.iter().map(|row| row.iter().map(shown).collect());
        format!("{}\n{}", table.title, text::table_with_names(table.names, &table.header, rows))
    };
    let only = profile.ranks.first().filter(|_| profile.ranks.len() == 1);
    blocks.extend(shown_rank(profile).or(only).map(|rank| lines(vec![heading(rank), verdict(rank)])));
    if let Some((summary, changed)) = compared.map(changes) {
        blocks.push(summary);
        blocks.extend((!changed.rows.is_empty()).then(|| table(changed)));
    }
    for (number, found) in (1..).zip(&profile.findings) {
        let finding = &found.finding;
        let rank = if profile.ranks.len() > 1 { format!(" on rank {}", found.rank) } else { String::new() };
        let mut own = vec![format!("{number}. {}, {}{rank}", finding.kind.title(), percent(finding.share))];
        own.push(format!("   {}", finding.summary));
        own.extend(found.evidence.iter().map(|line| format!("   - {line}")));
        own.push(format!("   Try: {}", finding.advice));
        blocks.push(lines(own));
    }
    if profile.findings.is_empty() && shown_rank(profile).is_some() {
        blocks.push("No finding: no cause that the trace shows takes much of the step.".into());
    }
    blocks.push(lines(notes(profile)));
    blocks.extend(tables(profile).into_iter().map(table));
    blocks.retain(|block| !block.is_empty());
    blocks.join("\n\n") + "\n"
}
