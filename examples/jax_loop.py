"""A Tracker in a JAX loop. Start `mfud serve`, then `python examples/jax_loop.py`."""

import jax
import jax.numpy as jnp

import mfud

VOCABULARY, WIDTH, GLOBAL_BATCH, SEQ_LEN, LOG_EVERY = 256, 64, 8, 32, 10


def loss_of(weights: dict[str, jax.Array], ids: jax.Array) -> jax.Array:
    logits = weights["embed"][ids] @ weights["head"]
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), jnp.roll(ids, -1, 1)[..., None], -1).mean()


def update(weights: dict[str, jax.Array], ids: jax.Array) -> tuple[dict[str, jax.Array], jax.Array]:
    loss, gradients = jax.value_and_grad(loss_of)(weights, ids)
    return jax.tree.map(lambda weight, gradient: weight - gradient, weights, gradients), loss


train_step = jax.jit(update)
key = jax.random.key(0)
weights = {"embed": jax.random.normal(key, (VOCABULARY, WIDTH)), "head": jnp.zeros((WIDTH, VOCABULARY))}

# A model with a config.json or a preset passes that instead of flops_per_token.
cost = 6 * WIDTH * VOCABULARY
with mfud.Tracker(flops_per_token=cost, precision="fp32", token_scope="job", log_every=LOG_EVERY) as tracker:
    for step in range(1, 31):
        ids = jax.random.randint(jax.random.fold_in(key, step), (GLOBAL_BATCH, SEQ_LEN), 0, VOCABULARY)
        weights, loss = train_step(weights, ids)
        tracker.add(tokens=ids.size)
        # JAX only queues the work. Reading the loss first makes the warm-up and each window end when the device does.
        if step == 1 or step % LOG_EVERY == 0:
            print(f"step {step}: loss {float(loss):.3f}")
        tracker.step()
