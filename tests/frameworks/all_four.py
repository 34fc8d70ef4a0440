"""The four scripts and their resumes in one interpreter, since importing the frameworks costs more than training."""

import os
import sys

from frameworks import split_models, with_accelerate, with_lightning, with_torch, with_trainer

for script in (with_trainer, with_accelerate, with_lightning, with_torch):
    name = script.__name__.rpartition(".")[2]
    for resume in (False, True):
        os.environ["MFUD_RUN"] = f"{name}-{resume}"
        script.main(f"{sys.argv[1]}/{name}", resume)
split_models.main()
