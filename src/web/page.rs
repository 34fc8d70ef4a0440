//! The status page.

use axum::Router;

use crate::daemon::Hub;

pub fn routes(_: &Hub) -> Router {
    Router::new()
}
