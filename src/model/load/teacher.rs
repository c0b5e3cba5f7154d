//! The model that a student learns from. It lies on the student's devices, and is part of its memory.

use super::base::{Base, Teacher};
use crate::config::{self, Quant, Recipe};
use crate::error::Result;

const KEY: &str = "train.teacher";

impl Base {
    /// Opens the recipe's teacher, if it has one, and pins it there.
    pub fn open_teacher(&mut self, recipe: &mut Recipe) -> Result<()> {
        let train = &recipe.train;
        let Some(name) = &train.teacher else { return Ok(()) };
        let mut own = Recipe::default();
        own.model = config::Model {
            name_or_path: name.clone(),
            revision: train.teacher_revision.clone().unwrap_or(own.model.revision),
            quant: train.teacher_quant.unwrap_or(self.quant),
            double_quant: recipe.model.double_quant,
            dropout: Some(0.0),
            ..config::Model::default()
        };
        let base = Self::open(&own).map_err(|error| error.at(recipe.place_of(KEY)))?;
        if base.architecture.is_encoder() || base.stored_head().is_some() {
            return Err(recipe.error(KEY, "is no language model", "give a model that writes text"));
        }
        if train.teacher_quant.is_some_and(|asked| asked != base.quant) {
            let cause = "is set, but the teacher's weights are used as they are stored";
            return Err(recipe.error("train.teacher_quant", cause, "remove the key"));
        }
        let follows_student = train.teacher_quant.is_none() && !base.is_prequantized;
        recipe.train.teacher = Some(base.files.name());
        recipe.train.teacher_revision = base.files.commit().map(str::to_owned);
        self.teacher = Some(Box::new(Teacher { base, follows_student }));
        Ok(())
    }

    pub fn teacher(&self) -> Option<&Self> {
        self.teacher.as_ref().map(|teacher| &teacher.base)
    }

    /// The teacher, and its quantization while the student has `quant`.
    pub(in crate::model) fn teacher_under(&self, quant: Quant) -> Option<(&Self, Quant)> {
        let Teacher { base, follows_student } = self.teacher.as_deref()?;
        Some((base, if *follows_student { quant } else { base.quant }))
    }

    pub fn set_quant(&mut self, quant: Quant) {
        self.quant = quant;
        if let Some(teacher) = self.teacher.as_mut().filter(|teacher| teacher.follows_student) {
            teacher.base.quant = quant;
        }
    }
}
