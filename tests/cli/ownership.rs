//! Only what `peft` wrote is ever removed or replaced.
