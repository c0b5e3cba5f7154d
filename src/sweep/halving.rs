//! Successive halving. Who goes on follows from the trials' records alone, so every process and every
//! resumed sweep comes to the same choice, in whatever order the work was done.

/// Each rung keeps one trial in so many, and lies so many times as far as the one before.
const FACTOR: usize = 3;
/// A further one would come too early to tell anything.
const MOST_RUNGS: usize = 3;

pub struct Halving {
    /// How many trials go on from each rung.
    pub quotas: Vec<usize>,
}

/// A trial, as far as it has come.
#[derive(Clone)]
pub struct Entrant {
    pub learning_rate: f64,
    /// At each rung that it has reached; more is better.
    pub merits: Vec<f64>,
    pub state: State,
}

#[derive(Clone, Copy, PartialEq)]
pub enum State {
    Open,
    /// With its final merit, which stands for any rungs that it ended before.
    Done(f64),
    Failed,
}

/// The work that is to be done now. With no trials, the sweep is over.
#[derive(Debug, PartialEq, Eq)]
pub struct Due {
    /// Where they are to pause; `None` is their end.
    pub rung: Option<usize>,
    pub trials: Vec<usize>,
}

impl Halving {
    pub fn new(trials: usize, prunes: bool) -> Self {
        let first = (prunes && trials > 1).then(|| trials.div_ceil(FACTOR));
        let quotas = std::iter::successors(first, |left| (*left > 2).then(|| left.div_ceil(FACTOR)));
        Self { quotas: quotas.take(MOST_RUNGS).collect() }
    }

    fn divisor(&self, rung: usize) -> usize {
        FACTOR.pow((self.quotas.len() - rung) as u32)
    }

    /// A warm-up says little about a rate, so the shares count from its end.
    pub fn step_of(&self, rung: usize, steps: usize, warmup: usize) -> usize {
        warmup + steps.saturating_sub(warmup).div_ceil(self.divisor(rung))
    }

    pub fn describe(&self) -> Option<String> {
        let rung = |(rung, quota)| format!("{quota} left after 1/{} of the steps", self.divisor(rung));
        self.quotas.iter().enumerate().map(rung).reduce(|all, next| format!("{all}, {next}"))
    }

    pub fn due(&self, entrants: &[Entrant]) -> Due {
        let mut field: Vec<usize> = (0..entrants.len()).collect();
        let is_open = |trial: &usize| entrants[*trial].state == State::Open;
        for rung in 0..self.quotas.len() {
            let is_late = |trial: &usize| is_open(trial) && entrants[*trial].merits.len() <= rung;
            if field.iter().any(is_late) {
                return Due { rung: Some(rung), trials: field.into_iter().filter(is_late).collect() };
            }
            field = self.survivors(entrants, &field, rung);
        }
        Due { rung: None, trials: field.into_iter().filter(is_open).collect() }
    }

    /// The best first. One that fails on its way to the next rung leaves its place to another.
    fn survivors(&self, entrants: &[Entrant], field: &[usize], rung: usize) -> Vec<usize> {
        let merit = |trial: &usize| {
            let Entrant { merits, state, .. } = &entrants[*trial];
            match state {
                State::Failed if merits.len() <= rung + 1 => None,
                State::Done(last) => Some((*trial, *merits.get(rung).unwrap_or(last))),
                _ => Some((*trial, *merits.get(rung)?)),
            }
        };
        let mut ranked: Vec<_> = field.iter().filter_map(merit).collect();
        ranked.sort_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0)));

        // Early on, a higher rate is ahead whether or not it ends better. So before the last rung, the rates
        // are cut into bands of neighbours, and each band's best goes on first.
        let mut rates: Vec<_> = field.iter().map(|trial| entrants[*trial].learning_rate).collect();
        rates.sort_by(f64::total_cmp);
        rates.dedup();
        let (quota, is_last) = (self.quotas[rung], rung + 1 == self.quotas.len());
        let mut has_leader = vec![false; if is_last { 1 } else { quota.min(rates.len()) }];
        let (leaders, others): (Vec<_>, Vec<_>) = ranked.iter().map(|(trial, _)| *trial).partition(|trial| {
            let place = rates.partition_point(|rate| *rate < entrants[*trial].learning_rate);
            let band = place * has_leader.len() / rates.len();
            !std::mem::replace(&mut has_leader[band], true)
        });
        leaders.into_iter().chain(others).take(quota).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn open(learning_rate: f64, merits: &[f64]) -> Entrant {
        Entrant { learning_rate, merits: merits.to_vec(), state: State::Open }
    }

    #[test]
    fn rungs_thin_the_trials_to_one_or_two_and_come_after_the_warmup() {
        let quotas = |trials| Halving::new(trials, true).quotas;
        assert_eq!([1, 2, 6, 12, 100].map(quotas), [&[][..], &[1], &[2], &[4, 2], &[34, 12, 4]]);
        let halving = Halving::new(12, true);
        assert_eq!([0, 1].map(|rung| halving.step_of(rung, 36, 0)), [4, 12]);
        assert_eq!([0, 1].map(|rung| halving.step_of(rung, 100, 10)), [20, 40]);
    }

    #[test]
    fn the_first_rung_keeps_every_rate_and_the_last_only_the_best() {
        // Four ranks by three rates; the higher each is, the further ahead.
        let halving = Halving::new(12, true);
        let rate = |trial: usize| (trial % 3) as f64;
        let mut all: Vec<_> =
            (0..12).map(|at| open(rate(at), &[10.0 * rate(at) + (at / 3) as f64])).collect();
        assert_eq!(halving.due(&all), Due { rung: Some(1), trials: vec![11, 10, 9, 8] });
        for (trial, merit) in [(11, 1.0), (10, 4.0), (9, 2.0)] {
            all[trial].merits.push(merit);
        }
        assert_eq!(halving.due(&all), Due { rung: Some(1), trials: vec![8] });
        all[8].merits.push(3.0);
        assert_eq!(halving.due(&all), Due { rung: None, trials: vec![10, 8] });
    }

    #[test]
    fn many_rates_are_kept_by_bands() {
        let all: Vec<_> = (0..9).map(|at| open(f64::from(at), &[f64::from(at)])).collect();
        assert_eq!(Halving::new(9, true).due(&all).trials, [8, 5, 2]);
    }

    #[test]
    fn a_survivor_that_fails_is_replaced_and_one_that_ended_early_keeps_its_place() {
        let (halving, mut all) =
            (Halving::new(4, true), [4.0, 3.0, 2.0, 1.0].map(|merit| open(1.0, &[merit])));
        all[0].state = State::Failed;
        assert_eq!(halving.due(&all).trials, [1, 2]);
        all[3] = Entrant { state: State::Done(9.0), ..open(1.0, &[]) };
        assert_eq!(halving.due(&all).trials, [1]);
    }
}
