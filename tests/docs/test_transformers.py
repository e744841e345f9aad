"""The page on Hugging Face runs as it is. A small local checkpoint has the real one's name."""

import gc
import re
import shlex
import string
import sys

import torch
import transformers

from parity.guide.pages import GUIDE
from ports.checking import worker
from ports.conversion import hyperparameters
from tests.conversion.to_torch.porting import this_process

PAGE = (GUIDE / "transformers.md").read_text()
BLOCK = re.compile(r"^```(sh|python)\n(.*?)\n```$", re.DOTALL | re.MULTILINE)


def save_checkpoint(folder):
    letters = [start + letter for start in ("", "##") for letter in string.ascii_lowercase]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    transformers.DistilBertTokenizer(vocab=vocabulary).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"vocab_size": len(tokens), "dim": 16, "hidden_dim": 24, "n_layers": 1, "n_heads": 2}
    # With so little dropout, three small steps are sure to lower the loss.
    rates = dict.fromkeys(["dropout", "attention_dropout", "seq_classif_dropout"], 0.001)
    config = transformers.DistilBertConfig(**sizes, **rates, initializer_range=0.3)
    transformers.DistilBertForSequenceClassification(config).save_pretrained(folder)


def test_the_page_runs(ports, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(worker, "process", this_process)
    monkeypatch.setattr(gc, "collect", lambda: 0)  # which Keras calls for each quantised layer
    monkeypatch.setattr(  # the search for them takes long, and the page has no use for it
        hyperparameters, "draft_with_arguments", lambda source, draft: (draft([source.graph]), [])
    )
    save_checkpoint(re.search(r"hf:(\S+)", PAGE)[1])
    names = {}
    try:
        for language, code in BLOCK.findall(PAGE):
            if language == "sh":
                outcome = ports(*shlex.split(code)[1:])
                assert outcome.status == 0, outcome.err
            else:
                exec(code, names)
    finally:
        for name in ("port", "port.model"):
            sys.modules.pop(name, None)
    assert not [w for w in names["small"].weights if w.ndim == 2 and w.dtype == "float32"]
