"""What every script trains on. The tests work out their expected values from here, without PyTorch."""

RANKS = 2
MICRO_BATCH = 2
ACCUMULATION = 4
# Ten micro-batches a rank, so an epoch's steps have 4, 4 and 2.
LENGTHS = [5 + (7 * sample) % 19 for sample in range(40)]
STEPS_PER_EPOCH = 3
EPOCHS = 4
RESUME_EPOCH = 2

HIDDEN, INTERMEDIATE, LAYERS, VOCABULARY = 16, 32, 2, 64

# Each script sleeps this long in every evaluation and save, and on rank 0 for every training sample.
EVAL_SECONDS = SAVE_SECONDS = 0.15
SAMPLE_SECONDS = 0.004
