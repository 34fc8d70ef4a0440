//! A profile as one HTML file, with a picture of the step. It has no script, and needs nothing else.

use std::fmt::{self, Write};

use super::{POLICY, STYLE};
use crate::report::profile::{self as words, Table};
use crate::text::units::brief;
use crate::text::{Printable, percent};
use crate::trace::kernels::{Changes, Lane, Picture, Profile, RankProfile};

const OWN_STYLE: &str = include_str!("assets/profile.css");

/// Any text, as the content of an element.
struct Escaped<'a>(&'a str);

impl fmt::Display for Escaped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&Printable(self.0).to_string().replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;"))
    }
}

pub fn document(profile: &Profile, changes: Option<&Changes>) -> String {
    let nonce = format!("{:032x}", fastrand::u128(..));
    let mut body = String::new();
    _ = write_body(&mut body, profile, changes);
    format!(
        r#"<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{POLICY}; style-src 'nonce-{nonce}'">
<title>mfud profile</title><style nonce="{nonce}">{STYLE}{OWN_STYLE}</style></head>
<body><div id="page" class="profile"><div class="masthead"><b>mfud</b>profile</div><main>{body}</main></div></body></html>
"#
    )
}

fn write_body(out: &mut String, profile: &Profile, changes: Option<&Changes>) -> fmt::Result {
    let shown = words::shown_rank(profile);
    if let Some(rank) = shown.or(profile.ranks.first()) {
        let (heading, verdict) = (words::heading(rank), words::verdict(rank));
        write!(out, r#"<section class="card"><p class="caption">{} · {}</p>"#, Escaped(&heading), Escaped(&rank.file))?;
        write!(out, "<h1>{}</h1>", Escaped(&verdict))?;
        write_shares(out, rank)?;
        for note in words::notes(profile) {
            write!(out, r#"<p class="quiet">{}</p>"#, Escaped(&note))?;
        }
        out.push_str("</section>");
    }
    if let Some((summary, table)) = changes.map(words::changes) {
        write_table(out, &table, &summary)?;
    }
    write_findings(out, profile)?;
    let others = profile.ranks.iter().filter(|rank| !shown.is_some_and(|shown| std::ptr::eq(shown, *rank)));
    for rank in shown.into_iter().chain(others) {
        if let Some(picture) = &rank.picture {
            write_picture(out, rank, picture)?;
        }
    }
    words::tables(profile).iter().try_for_each(|table| write_table(out, table, ""))
}

/// The step as one bar, with its compute divided among the classes.
fn write_shares(out: &mut String, rank: &RankProfile) -> fmt::Result {
    let Some(step) = rank.best_step() else { return Ok(()) };
    let classes = rank.kernels.iter().filter(|(class, _)| class.is_compute());
    let scale = step.compute / classes.clone().map(|(_, seconds)| seconds).sum::<f64>();
    let mut parts: Vec<(&str, _, _)> = classes.map(|(it, seconds)| (it.into(), it.title(), seconds * scale)).collect();
    let rest = ["communication", "copies", "idle"]
        .into_iter()
        .zip(step.parts().into_iter().skip(1))
        .map(|(key, it)| (key, it.0, it.1));
    parts.extend(rest);
    parts.retain(|(_, _, seconds)| *seconds > 0.0);
    out.push_str(r#"<svg class="shares" viewBox="0 0 1 1" preserveAspectRatio="none" aria-hidden="true">"#);
    let mut start = 0.0;
    for (key, _, seconds) in &parts {
        let width = seconds / step.seconds();
        write!(out, r#"<rect class="of-{key}" x="{start:.4}" width="{width:.4}" height="1"/>"#)?;
        start += width;
    }
    out.push_str(r#"</svg><ul class="keys">"#);
    for (key, title, seconds) in parts {
        write!(out, r#"<li><i class="of-{key}"></i>{title} <b>{}</b></li>"#, percent(seconds / step.seconds()))?;
    }
    write!(out, "</ul>")
}

fn write_findings(out: &mut String, profile: &Profile) -> fmt::Result {
    if profile.findings.is_empty() {
        return Ok(());
    }
    out.push_str(r#"<section class="card"><header><h2>What to fix</h2></header><ol class="fixes">"#);
    for found in &profile.findings {
        let (finding, share) = (&found.finding, percent(found.finding.share));
        let rank = if profile.ranks.len() > 1 { format!(" on rank {}", found.rank) } else { String::new() };
        write!(out, "<li><strong>{share}</strong><div><h3>{}{rank}</h3>", finding.kind.title())?;
        write!(out, "<p>{}</p><p><b>Try:</b> {}</p></div>", Escaped(&finding.summary), Escaped(&finding.advice))?;
        out.push_str(r#"<ul class="quiet">"#);
        found.evidence.iter().try_for_each(|line| write!(out, "<li>{}</li>", Escaped(line)))?;
        out.push_str("</ul></li>");
    }
    write!(out, "</ol></section>")
}

fn write_picture(out: &mut String, rank: &RankProfile, picture: &Picture) -> fmt::Result {
    let what = if rank.steps.is_some() { "One traced step" } else { "The trace" };
    write!(out, r#"<section class="card"><header><h2>{what} on rank {}</h2>"#, rank.rank)?;
    out.push_str(
        r#"<span class="caption">A column is as full as its moment was busy.</span></header><div class="lanes">"#,
    );
    for lane in &picture.lanes {
        write_lane(out, lane)?;
    }
    out.push_str(r#"<span></span><div class="ticks caption">"#);
    (0..=4).try_for_each(|tick| write!(out, "<span>{}</span>", brief(picture.seconds * f64::from(tick) / 4.0)))?;
    out.push_str(r#"</div><span></span><ul class="keys">"#);
    let mut keys = Vec::new();
    for (key, title, _) in picture.lanes.iter().flat_map(|lane| &lane.layers) {
        if !keys.contains(key) {
            keys.push(key);
            write!(out, r#"<li><i class="of-{key}"></i>{title}</li>"#)?;
        }
    }
    write!(out, "</ul></div></section>")
}

/// Each layer is drawn from the floor to its top, the highest first, so that the lower ones cover its lower part.
fn write_lane(out: &mut String, lane: &Lane) -> fmt::Result {
    let (title, columns) = (lane.title, lane.layers.first().map_or(0, |layer| layer.2.len()));
    write!(out, r#"<span class="caption">{title}</span><svg class="lane-{title}" viewBox="0 0 {columns} 100" "#)?;
    write!(out, r#"preserveAspectRatio="none" role="img" aria-label="{title} over time">"#)?;
    for (place, (key, title, shares)) in lane.layers.iter().enumerate().rev() {
        write!(out, r#"<path class="of-{key}" d="M0 100"#)?;
        for (column, own) in shares.iter().enumerate() {
            let top: f32 = lane.layers[..=place].iter().map(|layer| layer.2[column]).sum();
            write!(out, "V{:.0}h1", if *own > 0.0 { 100.0 - 100.0 * top.min(1.0) } else { 100.0 })?;
        }
        write!(out, r#"V100z"><title>{title}</title></path>"#)?;
    }
    write!(out, "</svg>")
}

fn write_table(out: &mut String, table: &Table, summary: &str) -> fmt::Result {
    write!(out, r#"<section class="card"><header><h2>{}</h2></header>"#, Escaped(&table.title))?;
    write!(out, r#"<p>{}</p><div class="figures-of"><table>"#, Escaped(summary))?;
    let header: Vec<_> = table.header.iter().map(ToString::to_string).collect();
    let rows = table.rows.first().map(|_| ("th", &header)).into_iter().chain(table.rows.iter().map(|row| ("td", row)));
    for (tag, row) in rows {
        out.push_str("<tr>");
        for (column, cell) in row.iter().enumerate() {
            let class = if column < table.names { "word" } else { "amount" };
            write!(out, r#"<{tag} class="{class}">{}</{tag}>"#, Escaped(cell))?;
        }
        out.push_str("</tr>");
    }
    write!(out, "</table></div></section>")
}
