//! The status page, live and as a file.
//!
//! Every word and figure is settled here, in an [`Overview`]. The script in `assets` and `mfud status` only lay it out.

mod figures;
mod live;
mod notices;
pub mod overview;
pub mod profile;
mod profiled;
mod recorded;
mod tables;
mod timeline;
mod timelines;

use axum::extract::{Query, State};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use overview::Overview;
use serde::Deserialize;
use timelines::Timelines;

use crate::hub::Hub;
use crate::report;

/// Answers with an [`Overview`]. It serves this version's page and `mfud status`, and is no public API.
pub const OVERVIEW_PATH: &str = "/page/overview";

const FRAME: &str = include_str!("assets/index.html");
const ICON: &str = include_str!("assets/icon.svg");
const STYLE: &str = include_str!("assets/style.css");
const SCRIPT: &str = concat!(
    include_str!("assets/dom.js"),
    include_str!("assets/chart.js"),
    include_str!("assets/sheet.js"),
    include_str!("assets/main.js"),
);
/// Nothing is allowed but what each form of the page adds to this, and no string can become markup.
const POLICY: &str = "default-src 'none'; base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'";

pub fn routes(hub: &Hub) -> Router {
    let timelines = Timelines::default();
    hub.observe(timelines.clone());
    // The addresses are relative, so that the page also works behind a proxy that adds a prefix.
    let head = r#"<link rel="icon" href="page/icon.svg"><link rel="stylesheet" href="page/style.css">"#;
    let page = frame(head, r#"<script src="page/script.js"></script>"#);
    Router::new()
        .route("/", get(async move || asset("text/html; charset=utf-8", page)))
        .route("/page/icon.svg", get(async || asset("image/svg+xml", ICON)))
        .route("/page/style.css", get(async || asset("text/css; charset=utf-8", STYLE)))
        .route("/page/script.js", get(async || asset("text/javascript; charset=utf-8", SCRIPT)))
        .route(OVERVIEW_PATH, get(overview).with_state((hub.clone(), timelines)))
}

/// The page of recorded runs, as one file that needs nothing else.
pub fn document(runs: &[report::Run]) -> String {
    // `<` occurs only inside JSON's strings, where its escape means the same and cannot end the element.
    let data = serde_json::to_string(&recorded::overview(runs)).unwrap_or_default().replace('<', r"\u003c");
    let nonce = format!("{:032x}", fastrand::u128(..));
    let policy = format!("{POLICY}; style-src 'nonce-{nonce}'; script-src 'nonce-{nonce}'");
    frame(
        &format!(
            r#"<meta http-equiv="Content-Security-Policy" content="{policy}"><style nonce="{nonce}">{STYLE}</style>"#
        ),
        &format!(
            r#"<script type="application/json" id="recorded">{data}</script><script nonce="{nonce}">{SCRIPT}</script>"#
        ),
    )
}

/// Users' text is only ever in `scripts`, which goes in last and so is never searched for a placeholder.
fn frame(head: &str, scripts: &str) -> String {
    FRAME.replacen("<!-- head -->", head, 1).replacen("<!-- scripts -->", scripts, 1)
}

fn asset(content_type: &'static str, body: impl IntoResponse) -> Response {
    let policy = format!("{POLICY}; style-src 'self'; script-src 'self'; img-src 'self'; connect-src 'self'");
    let headers = [
        (header::CONTENT_TYPE, content_type),
        (header::CONTENT_SECURITY_POLICY, &policy),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-cache"),
    ];
    (headers, body).into_response()
}

#[derive(Deserialize)]
struct Choice {
    run: Option<String>,
}

async fn overview(State((hub, timelines)): State<(Hub, Timelines)>, Query(choice): Query<Choice>) -> Json<Overview> {
    Json(live::overview(&hub.status(), choice.run.as_deref(), &timelines))
}
