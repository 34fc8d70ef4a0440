//! What a config says that its family does not read, where the family is only a guess.

use crate::model::config::Config;
use crate::model::error::{ModelError, Result, shown};
use serde_json::Value;

/// Keys that give a model other matrices or masks whenever they are set.
const DECISIVE: &str = "num_experts num_local_experts n_routed_experts moe_num_experts n_shared_experts \
    num_shared_experts shared_expert_intermediate_size first_k_dense_replace routed_expert_hidden_size moe_latent_size \
    kv_lora_rank q_lora_rank index_topk sparse_attention_config compress_ratios hc_mult hybrid_override_pattern \
    attn_type_list linear_attn_config linear_num_value_heads mamba_d_state ssm_state_size state_size block_configs";
/// Parts of the names of keys that never change a product.
const HARMLESS: &str = "token_id token_index eps dropout pdrop rope rotary initializer init_std dtype version \
    name_or_path model_type architectures auto_map cache _act activation max_position quantization label scal \
    multiplier loss aux pretraining_tp implementation flash output_ return_dict norm_topk topk_group topk_method \
    n_group scoring_func ep_size tokenizer temperature penalty beam top_k top_p do_sample _length ngram chunk_size_feed early_stopping \
    num_return pruned_heads remove_invalid torchscript typical_p bfloat16";
const MOST_NAMED: usize = 16;

/// Refuses a config with a decisive key that `family` has not read, and otherwise names the keys that might matter.
pub fn check(config: &Config, family: &str) -> Result<Option<String>> {
    let mut unread = config.unread();
    unread.retain(|(_, value)| !value.is_null());
    // One expert is an MLP.
    let is_set = |key: &str, value: &Value| *value != 0 && *value != false && !(key == "num_experts" && *value == 1);
    let is_decisive = |(key, value): &&(&str, &Value)| DECISIVE.split(' ').any(|it| it == *key) && is_set(key, value);
    let decisive: Vec<_> = unread.iter().filter(is_decisive).map(|(key, _)| *key).collect();
    if !decisive.is_empty() {
        return Err(ModelError::new(format!(
            "`{family}` has no use for {}, which would change the count; choose another family, write the model as \
             blocks, or drop a key with `--set {}=null`",
            listed(&decisive),
            decisive[0]
        )));
    }
    let doubtful = unread.iter().map(|(key, _)| *key).filter(|key| !HARMLESS.split(' ').any(|part| key.contains(part)));
    let doubtful: Vec<_> = doubtful.collect();
    Ok((!doubtful.is_empty())
        .then(|| format!("nothing depends on what `{family}` does not read ({})", listed(&doubtful))))
}

fn listed(keys: &[&str]) -> String {
    let named: Vec<_> = keys.iter().take(MOST_NAMED).map(|key| format!("`{}`", shown(key))).collect();
    let more = keys.len() - named.len();
    named.join(", ") + &if more > 0 { format!(" and {more} more") } else { String::new() }
}
