"""DeepSeek-VL as a family from outside plait: one tile through SigLIP, an MLP, and a Llama."""

from plait.families import (
    Family,
    LlamaBackbone,
    Model,
    Piece,
    PlainProjector,
    Spelled,
    TilePreprocessor,
    TileTower,
    llama_size,
    pixel_values,
    projector_size,
    tile_tower_size,
)


class DeepseekVL(Family):
    @property
    def sizes(self):
        vision, text = self.config.vision_config, self.config.text_config
        return {
            "vision": tile_tower_size(vision),
            "vision_projector": projector_size(vision.hidden_size, text.hidden_size, 1),
            "backbone": llama_size(text, tied=self.config.tie_word_embeddings),
        }

    def make_preprocessor(self):
        return OneTile(self.config, self.processor)

    def split(self, module):
        tower = module.model.vision_model
        parts = {
            "vision": TileTower(
                [tower.embeddings], tower.encoder.layers, [tower.post_layernorm], self.processor.medium
            ),
            "vision_projector": PlainProjector(module.model.aligner),
            "backbone": LlamaBackbone(module.model.language_model, module.lm_head),
        }
        return Model(parts, vocabulary=module.lm_head)

    def forward_arguments(self, sample, items):
        return pixel_values(items["vision"], self.processor.medium)


class OneTile(TilePreprocessor):
    def __init__(self, config, processor):
        self.token = processor.tokenizer.convert_ids_to_tokens(config.image_token_id)
        super().__init__(processor, fillers=[config.image_token_id], marker=self.token)
        self.tile = config.vision_config.image_size
        self.patches = (self.tile // config.vision_config.patch_size) ** 2

    def spell_medium(self, extent, alone):
        return Spelled(self.token * self.patches, [Piece(tokens=self.patches, rows=self.patches)])
