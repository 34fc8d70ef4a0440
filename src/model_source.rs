//! Finds the model that a user names on the command line.

pub fn load(_: &str) -> anyhow::Result<serde_json::Value> {
    anyhow::bail!("not built yet")
}
