//! Windows to Weights & Biases, in a run of the daemon's own beside the trainer's.
//!
//! The recorder turns the ledger's events into rows on the queue. Each run has a writer, a task on this sink's thread,
//! which takes them from there to the server.

mod account;
mod api;
mod history;
mod queue;
mod recorder;
mod retry;
mod sibling;
#[cfg(test)]
mod tests;
mod writer;

use std::sync::Arc;
use std::time::Duration;

use account::Account;
use api::Api;
use queue::Queue;
use recorder::Recorder;
use tracing::{info, warn};
use writer::Writer;

use super::destination::{self, variable};
use crate::hub::{Hub, Service};

const SINK: &str = "wandb";

#[derive(clap::Args, Clone, Debug, PartialEq)]
#[group(id = "wandb")]
#[command(next_help_heading = "Weights & Biases")]
pub struct Options {
    /// Write each run's windows to this W&B project; the key comes from WANDB_API_KEY or netrc
    #[arg(long, value_name = "PROJECT", value_parser = parse_name)]
    wandb_project: Option<String>,

    /// The team or user that owns the project [default: WANDB_ENTITY, else the key's own]
    #[arg(long, value_name = "ENTITY", value_parser = parse_name)]
    wandb_entity: Option<String>,

    /// The group of runs whose trainer names none [default: WANDB_RUN_GROUP, else the run's name]
    #[arg(long, value_name = "GROUP", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    wandb_group: Option<String>,

    /// How long rows are gathered before they are sent
    #[arg(long, value_name = "DURATION", default_value = "15s", value_parser = parse_interval)]
    wandb_flush_every: Duration,
}

pub fn start(options: &Options, hub: &Hub) -> anyhow::Result<Option<Service>> {
    let Ok(Some(api)) = connect(options, hub).inspect_err(|error| destination::give_up(hub.health(), SINK, error))
    else {
        return Ok(None);
    };
    hub.health().add_sink(SINK);
    info!("{SINK}: exporting to {}", api.account);
    let (api, queue) = (Arc::new(api), Arc::new(Queue::new(hub.clone())));
    let runtime = destination::spawn_runtime(SINK)?;
    runtime.spawn(api.clone().check_key());

    let (writer_api, writer_queue, flush_every) = (api.clone(), queue.clone(), options.wandb_flush_every);
    let start_writer = move |id| {
        runtime.spawn(Writer::new(id, writer_api.clone(), writer_queue.clone(), flush_every).run());
    };
    let group = options.wandb_group.clone().or_else(|| variable("WANDB_RUN_GROUP"));
    hub.observe(Recorder::new(queue.clone(), group, start_writer));
    Ok(Some(Service::new(move |deadline| {
        api.hurry();
        let left = queue.drain(deadline);
        if left > 0 {
            warn!("{SINK}: {left} rows were not delivered in time");
        }
    })))
}

/// Where rows would go, if anywhere. Nothing is contacted.
pub fn check(options: &Options) -> anyhow::Result<Option<String>> {
    Ok(connect(options, &Hub::default())?.map(|api| api.account.to_string()))
}

fn connect(options: &Options, hub: &Hub) -> anyhow::Result<Option<Api>> {
    let Some(project) = &options.wandb_project else { return Ok(None) };
    // Whoever sets these for a job expects nothing of it to reach a server.
    if let Some(mode) = variable("WANDB_MODE").filter(|mode| ["offline", "dryrun", "disabled"].contains(&&**mode)) {
        info!("{SINK}: off, because WANDB_MODE is {mode}");
        return Ok(None);
    }
    let account = Account::find(project, options.wandb_entity.as_deref())?;
    Api::new(account, hub.clone()).map(Some)
}

/// The SDK's rule for the name of a project.
fn parse_name(text: &str) -> Result<String, &'static str> {
    let is_valid = (1..=128).contains(&text.chars().count()) && !text.contains(['/', '\\', '#', '?', '%', ':']);
    is_valid.then(|| text.to_owned()).ok_or(r"expected a name of at most 128 characters, with none of / \ # ? % :")
}

fn parse_interval(text: &str) -> Result<Duration, String> {
    let interval = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    let allowed = Duration::from_millis(100)..=Duration::from_secs(3600);
    allowed.contains(&interval).then_some(interval).ok_or_else(|| "expected a time from 100ms to 1h".into())
}
