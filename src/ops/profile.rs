//! Where a device's time goes.

/// No work of one kind runs inside that of another, so their times add up.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Work {
    /// Matmuls with the base's weights, and the adapters' terms that are summed with them.
    Frozen,
    Adapters,
    Attention,
    /// The gated delta rule.
    Recurrence,
    Head,
    /// Norms, rotations, activations, convolutions, routing, sums and dropout.
    Rows,
    Optimizer,
}

impl Work {
    pub const ALL: [Self; 7] = [
        Self::Frozen,
        Self::Adapters,
        Self::Attention,
        Self::Recurrence,
        Self::Head,
        Self::Rows,
        Self::Optimizer,
    ];
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Spent {
    pub seconds: f64,
    /// The multiplications and additions of matmuls.
    pub operations: f64,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Profile([Spent; Work::ALL.len()]);

impl Profile {
    pub fn of(&self, work: Work) -> Spent {
        self.0[work as usize]
    }

    pub fn add(&mut self, work: Work, more: Spent) {
        self.0[work as usize].seconds += more.seconds;
        self.0[work as usize].operations += more.operations;
    }
}
