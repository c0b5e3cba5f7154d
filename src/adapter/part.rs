//! The tensors that an adapter has for one module, and their names in PEFT's file.

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Part {
    A,
    B,
    EmbeddingA,
    EmbeddingB,
    Magnitude,
    Weight,
    Bias,
}

impl Part {
    pub fn sides(of_embedding: bool) -> [Self; 2] {
        if of_embedding { [Self::EmbeddingA, Self::EmbeddingB] } else { [Self::A, Self::B] }
    }

    pub fn suffix(self) -> &'static str {
        match self {
            Self::A => "lora_A.weight",
            Self::B => "lora_B.weight",
            Self::EmbeddingA => "lora_embedding_A",
            Self::EmbeddingB => "lora_embedding_B",
            Self::Magnitude => "lora_magnitude_vector",
            Self::Weight => "weight",
            Self::Bias => "bias",
        }
    }

    pub fn name(self, path: &str) -> String {
        format!("base_model.model.{path}.{}", self.suffix())
    }

    /// A bias or a magnitude is one row here, and a vector in files.
    pub fn stored_shape(self, shape: &[usize; 2]) -> &[usize] {
        if matches!(self, Self::Bias | Self::Magnitude) { &shape[1..] } else { shape }
    }

    /// The axis that is as long as the rank.
    pub fn rank_axis(self) -> Option<usize> {
        match self {
            Self::A | Self::EmbeddingA => Some(0),
            Self::B | Self::EmbeddingB => Some(1),
            _ => None,
        }
    }

    /// The shape of a matrix that is stored together with its initial value.
    pub fn shape_with_init(self, mut shape: [usize; 2]) -> [usize; 2] {
        if let Some(axis) = self.rank_axis() {
            shape[axis] *= 2;
        }
        shape
    }
}
