"""A worker extension, as verl and OpenRLHF have. Workers import it by name."""

from safetensors.torch import load_file

from checkpoints import with_added_tokens

EXTENSION = "v1.trainer_extension.Trainer"


class Trainer:
    def load_file(self, path):
        self.model_runner.get_model().load_weights(load_file(path).items())

    def add_tokens(self, *tokens):
        self.update_vocab_mask(with_added_tokens(1000, *tokens))
