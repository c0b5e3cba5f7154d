//! Dynamic loss scaling, which keeps small gradients from vanishing in f16.

use serde::{Deserialize, Serialize};

/// These constants are those of PyTorch's `GradScaler`.
const START: f64 = 65_536.0;
const GROWTH_INTERVAL: usize = 2000;

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct LossScale {
    pub factor: f64,
    steps_since_overflow: usize,
}

impl Default for LossScale {
    fn default() -> Self {
        Self { factor: START, steps_since_overflow: 0 }
    }
}

impl LossScale {
    /// Halves the factor after an overflow. Returns whether a smaller factor is left to try the step with.
    pub fn shrink(&mut self) -> bool {
        *self = Self { factor: self.factor / 2.0, steps_since_overflow: 0 };
        self.factor >= START.recip()
    }

    pub fn note_success(&mut self) {
        self.steps_since_overflow += 1;
        if self.steps_since_overflow == GROWTH_INTERVAL {
            *self = Self { factor: self.factor * 2.0, steps_since_overflow: 0 };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_halves_on_overflow_doubles_after_a_quiet_stretch_and_gives_up_at_last() {
        let mut scale = LossScale::default();
        (1..GROWTH_INTERVAL).for_each(|_| scale.note_success());
        assert!(scale.shrink());
        (1..GROWTH_INTERVAL).for_each(|_| scale.note_success());
        assert_eq!(scale.factor, 32_768.0);
        scale.note_success();
        assert_eq!(scale.factor, 65_536.0);
        assert_eq!((0..100).take_while(|_| scale.shrink()).count(), 32);
    }
}
