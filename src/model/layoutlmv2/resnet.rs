//! What `detectron2_config_args` says about the visual backbone, and the convolutions that follow from it.

use std::num::NonZeroU16;

use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::error::{Error, Result};
use crate::model::config_json::{invalid, unsupported};

const ARGUMENTS: &str = "detectron2_config_args";
const PATH: &str = "layoutlmv2.visual.backbone";
/// The tensors of a frozen batch norm.
pub const NORM_PARTS: [&str; 4] = ["weight", "bias", "running_mean", "running_var"];

#[derive(Debug, Clone)]
pub struct ConvShape {
    pub path: String,
    /// [outputs, inputs / groups, side, side]
    pub weight: [usize; 4],
    pub stride: usize,
    pub groups: usize,
    /// A frozen batch norm follows it; or else it has a bias.
    pub has_norm: bool,
}

impl ConvShape {
    fn normed(path: String, [outputs, inputs, side]: [usize; 3], stride: usize, groups: usize) -> Self {
        Self { path, weight: [outputs, inputs / groups, side, side], stride, groups, has_norm: true }
    }

    fn biased(name: &str, sizes: [usize; 3]) -> Self {
        Self { has_norm: false, ..Self::normed(format!("{PATH}.{name}"), sizes, 1, 1) }
    }

    fn tensors(&self) -> Vec<(String, Vec<usize>)> {
        let vectors = if self.has_norm {
            NORM_PARTS.map(|part| format!("norm.{part}")).to_vec()
        } else {
            vec!["bias".to_owned()]
        };
        let vectors = vectors.into_iter().map(|name| (format!("{}.{name}", self.path), vec![self.weight[0]]));
        std::iter::once((format!("{}.weight", self.path), self.weight.to_vec())).chain(vectors).collect()
    }
}

#[derive(Debug, Clone)]
pub struct Bottleneck<C> {
    pub path: [C; 3],
    pub shortcut: Option<C>,
}

/// The blocks of one resolution, and the convolution that takes their output into the feature pyramid.
#[derive(Debug, Clone)]
pub struct Stage<C> {
    pub blocks: Vec<Bottleneck<C>>,
    pub lateral: C,
}

/// A ResNet or ResNeXt under a feature pyramid, of which only the finest level is used.
#[derive(Debug, Clone)]
pub struct ResNet<C> {
    /// The channels are blue, green and red, from 0 to 255.
    pub pixel_mean: [f32; 3],
    pub pixel_std: [f32; 3],
    pub stem: C,
    pub stages: Vec<Stage<C>>,
    pub output: C,
}

struct Arguments(Value);

impl Arguments {
    fn of(config: &Value) -> Result<Self> {
        let levels = json!(["res2", "res3", "res4", "res5"]);
        // transformers' own arguments apply only where the config has none.
        let arguments = match &config[ARGUMENTS] {
            Value::Null => json!({
                "MODEL.PIXEL_STD": [57.375, 57.12, 58.395],
                "MODEL.RESNETS.DEPTH": 101,
                "MODEL.RESNETS.NUM_GROUPS": 32,
                "MODEL.RESNETS.WIDTH_PER_GROUP": 8,
                "MODEL.RESNETS.STRIDE_IN_1X1": false,
            }),
            given if given.is_object() => given.clone(),
            other => return Err(invalid(format!("`{ARGUMENTS}` = {other} is not a table"))),
        };
        for (key, built) in [
            ("MODEL.BACKBONE.NAME", json!("build_resnet_fpn_backbone")),
            ("MODEL.RESNETS.NORM", json!("FrozenBN")),
            ("MODEL.RESNETS.RES5_DILATION", json!(1)),
            ("MODEL.RESNETS.DEFORM_ON_PER_STAGE", json!([false, false, false, false])),
            ("MODEL.RESNETS.OUT_FEATURES", levels.clone()),
            ("MODEL.FPN.IN_FEATURES", levels),
            ("MODEL.FPN.NORM", json!("")),
            ("MODEL.FPN.FUSE_TYPE", json!("sum")),
        ] {
            if arguments.get(key).is_some_and(|given| *given != built) {
                return Err(Self(arguments).unsupported(key));
            }
        }
        Ok(Self(arguments))
    }

    /// `default` is detectron2's.
    fn get<T: DeserializeOwned>(&self, key: &str, default: Value) -> Result<T> {
        T::deserialize(self.0.get(key).unwrap_or(&default))
            .map_err(|cause| invalid(format!("`{key}` in `{ARGUMENTS}`: {cause}")))
    }

    fn size(&self, key: &str, default: usize) -> Result<usize> {
        self.get(key, default.into()).map(|size: NonZeroU16| size.get().into())
    }

    fn unsupported(&self, key: &str) -> Error {
        unsupported(key, &self.0[key]).at(format!("`{ARGUMENTS}`"))
    }
}

impl ResNet<ConvShape> {
    pub fn parse(config: &Value) -> Result<Self> {
        let arguments = Arguments::of(config)?;
        let depths = match arguments.size("MODEL.RESNETS.DEPTH", 50)? {
            50 => [3, 4, 6, 3],
            101 => [3, 4, 23, 3],
            152 => [3, 8, 36, 3],
            _ => return Err(arguments.unsupported("MODEL.RESNETS.DEPTH")),
        };
        let stem = arguments.size("MODEL.RESNETS.STEM_OUT_CHANNELS", 64)?;
        let first = arguments.size("MODEL.RESNETS.RES2_OUT_CHANNELS", 256)?;
        let groups = arguments.size("MODEL.RESNETS.NUM_GROUPS", 1)?;
        let width = groups * arguments.size("MODEL.RESNETS.WIDTH_PER_GROUP", 64)?;
        let pyramid = arguments.size("MODEL.FPN.OUT_CHANNELS", 256)?;
        let strides_first: bool = arguments.get("MODEL.RESNETS.STRIDE_IN_1X1", true.into())?;
        let block = |stage: usize, index: usize| {
            let inner = width << stage;
            let outputs = first << stage;
            let (inputs, stride) = match (stage, index) {
                (0, 0) => (stem, 1),
                (_, 0) => (outputs / 2, 2),
                _ => (outputs, 1),
            };
            let conv = |name, sizes, stride, groups| {
                let path = format!("{PATH}.bottom_up.res{}.{index}.{name}", stage + 2);
                ConvShape::normed(path, sizes, stride, groups)
            };
            let strides = if strides_first { [stride, 1] } else { [1, stride] };
            Bottleneck {
                path: [
                    conv("conv1", [inner, inputs, 1], strides[0], 1),
                    conv("conv2", [inner, inner, 3], strides[1], groups),
                    conv("conv3", [outputs, inner, 1], 1, 1),
                ],
                shortcut: (inputs != outputs).then(|| conv("shortcut", [outputs, inputs, 1], stride, 1)),
            }
        };
        let stage = |(stage, depth): (usize, usize)| Stage {
            blocks: (0..depth).map(|index| block(stage, index)).collect(),
            lateral: ConvShape::biased(&format!("fpn_lateral{}", stage + 2), [pyramid, first << stage, 1]),
        };
        let pixel_std: [f32; 3] = arguments.get("MODEL.PIXEL_STD", json!([1, 1, 1]))?;
        if !pixel_std.iter().all(|std| *std > 0.0) {
            return Err(arguments.unsupported("MODEL.PIXEL_STD"));
        }
        Ok(Self {
            pixel_mean: arguments.get("MODEL.PIXEL_MEAN", json!([103.53, 116.28, 123.675]))?,
            pixel_std,
            stem: ConvShape::normed(format!("{PATH}.bottom_up.stem.conv1"), [stem, 3, 7], 2, 1),
            stages: depths.into_iter().enumerate().map(stage).collect(),
            output: ConvShape::biased("fpn_output2", [pyramid, pyramid, 3]),
        })
    }

    pub fn channels(&self) -> usize {
        self.output.weight[0]
    }

    /// The name and shape of every tensor, with the pyramid's coarser outputs: transformers wants those too.
    pub fn tensors(&self) -> Vec<(String, Vec<usize>)> {
        let blocks = self.stages.iter().flat_map(|stage| &stage.blocks);
        let coarser = [3, 4, 5].map(|level| {
            ConvShape::biased(&format!("fpn_output{level}"), [self.channels(), self.channels(), 3])
        });
        (blocks.flat_map(|block| block.path.iter().chain(&block.shortcut)))
            .chain(self.stages.iter().map(|stage| &stage.lateral))
            .chain([&self.stem, &self.output])
            .chain(&coarser)
            .flat_map(ConvShape::tensors)
            .collect()
    }

    /// The same network, with what `load` makes of each convolution.
    pub fn map<C>(&self, load: &mut impl FnMut(&ConvShape) -> Result<C>) -> Result<ResNet<C>> {
        let mut stages = Vec::new();
        for stage in &self.stages {
            let mut blocks = Vec::new();
            for Bottleneck { path: [first, second, third], shortcut } in &stage.blocks {
                let path = [load(first)?, load(second)?, load(third)?];
                blocks.push(Bottleneck { path, shortcut: shortcut.as_ref().map(&mut *load).transpose()? });
            }
            stages.push(Stage { blocks, lateral: load(&stage.lateral)? });
        }
        let Self { pixel_mean, pixel_std, .. } = *self;
        Ok(ResNet { pixel_mean, pixel_std, stem: load(&self.stem)?, stages, output: load(&self.output)? })
    }
}
