"""The four scripts and their resumes in one interpreter, since importing the frameworks costs more than training."""

import os
import sys

from frameworks import split_models, with_accelerate, with_lightning, with_torch, with_trainer

for script in (with_trainer, with_accelerate, with_lightning, with_torch):
    name = script.__name__.rpartition(".")[2]
    for resume in (False, True):
        os.environ["MFUD_RUN"] = f"{name}-{resume}"
        # Steps wait for their recording's count, so these few would be over before a framework had a window to log.
        os.environ["MFUD_RECORD"] = "0" if script in (with_trainer, with_lightning) and not resume else "1"
        script.main(f"{sys.argv[1]}/{name}", resume)
split_models.main()
