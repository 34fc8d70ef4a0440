//! CLIP and SigLIP: an encoder of text and one of images, side by side. Each sequence comes with one image.

use super::family::{Family, Reading};
use super::heads::letters;
use super::towers::{Images, for_images};
use super::vision::{CLIP_TEXT, CLIP_VISION, SIGLIP_TEXT, SIGLIP_VISION};
use crate::model::config::{Config, KeyAliases};
use crate::model::error::Result;
use crate::model::graph::{Block, Matrix, Wire};
use crate::model::rate::{Rate, Side};
use crate::model::{Layout, Outline};
use serde_json::{Map, Value};

pub struct Pair {
    pub model_type: &'static str,
    text: &'static Family,
    vision: &'static Family,
    /// A matrix takes each encoder's result into a common space.
    projects: bool,
}

pub const ALL: &[Pair] = &[
    Pair { model_type: "clip", text: &CLIP_TEXT, vision: &CLIP_VISION, projects: true },
    Pair { model_type: "siglip", text: &SIGLIP_TEXT, vision: &SIGLIP_VISION, projects: false },
];

impl Pair {
    pub fn translate(&self, values: &Map<String, Value>, images: Images) -> Result<Layout> {
        let (outer, empty) = (Config::new(values, KeyAliases::PLAIN, ""), Map::new());
        let class = outer.list("architectures")?.and_then(<[_]>::first).and_then(Value::as_str);
        if class.is_some_and(|class| letters(class) != format!("{}model", self.model_type)) {
            return Err(outer.unsupported("architectures"));
        }
        // Older files have each section twice, and transformers then takes the one that ends in `_dict`.
        let section = |keys: [&'static str; 2], family: &Family| {
            let found = keys.into_iter().find_map(|key| Some((key, outer.get(key)?.as_object()?)));
            let (key, values) = found.unwrap_or((keys[1], &empty));
            Config::new(values, family.aliases(), format!("{key}."))
        };
        let text_config = section(["text_config_dict", "text_config"], self.text);
        let vision_config = section(["vision_config_dict", "vision_config"], self.vision);
        let text = Reading::new(self.text, &text_config, "text_model")?;
        let vision = Reading { image_size: images.size, ..Reading::new(self.vision, &vision_config, "vision_model")? };
        let tower =
            for_images(self.encoder(&vision, &outer, "visual_projection")?, &vision, images.count.unwrap_or(1))?;
        // The second side has a residual stream of its own.
        let tower = tower.into_iter().map(|block| Block { side: Side::Decoder, ..block });
        Ok(Layout {
            blocks: self.encoder(&text, &outer, "text_projection")?.into_iter().chain(tower).collect(),
            outline: Outline { hidden: text.hidden, layers: text.depth, vocabulary: 0 },
            uncounted: vec!["comparing each text with each image".into()],
            assumed: [text_config.defaulted(), vision_config.defaulted()].concat(),
            beyond_tokens: Some("its images"),
            keys: text_config.asked().into_iter().chain(outer.asked()).collect(),
            ..Layout::default()
        })
    }

    fn encoder(&self, reading: &Reading, outer: &Config, projection: &str) -> Result<Vec<Block>> {
        let mut blocks = (reading.family.body)(reading)?;
        if self.projects {
            let matrix = Matrix::new(projection, reading.hidden, outer.size_or("projection_dim", 512)?, false);
            let mut head = Block::new("head", Side::Input);
            head.project_at(Rate::Sequences, Wire::INPUT, matrix);
            blocks.push(head);
        }
        Ok(blocks)
    }
}
