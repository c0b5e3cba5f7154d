//! The charts that overlay the curves of several runs.

use plotters::style::RGBColor;

use super::axis::{Scale, can_place};
use super::chart::{COLORS, Chart, Drawing, GREY, Point};
use super::compared_run::ComparedRun;
use super::comparison::{MOST_CURVES, curve, overlay};
use super::groups::{Groups, letter};
use crate::error::Result;

/// Steps whose tokens differ by more than this factor are no fair measure of progress.
const UNEVEN_STEPS: f64 = 1.25;

/// The greys differ in a way that nobody sees, so that the style sheet can pick out one run's curves.
pub fn color(place: usize) -> RGBColor {
    let RGBColor(red, green, blue) = GREY;
    COLORS.get(place).copied().unwrap_or(RGBColor(red, green, blue + place.min(MOST_CURVES) as u8))
}

/// Some runs, each with its place on the page.
struct Selection<'a> {
    runs: Vec<(usize, &'a ComparedRun)>,
    /// It follows each title.
    suffix: String,
}

impl Selection<'_> {
    /// There is no chart where no run has a point.
    fn chart(&self, title: &str, points_of: impl Fn(&ComparedRun) -> Vec<Point>) -> Option<Chart> {
        let mut series = Vec::new();
        let mut not_finite = 0;
        for (place, run) in &self.runs {
            let points = points_of(run);
            not_finite += usize::from(points.iter().any(|point| !can_place(point.1)));
            if !points.is_empty() {
                series.push(curve(*place, color(*place), &points));
            }
        }
        if series.is_empty() {
            return None;
        }
        let mut chart = overlay(&format!("{title}{}", self.suffix), series);
        if not_finite > 0 {
            chart.remarks.push(format!("Runs with values that are not finite: {not_finite}."));
        }
        Some(chart)
    }

    fn by_step(&self, title: &str, name: &str) -> Option<Chart> {
        self.chart(title, |run| run.history.of(name).to_vec())
    }

    fn has_uneven_steps(&self) -> bool {
        let per_step =
            |(_, run): &(usize, &ComparedRun)| run.history.of("tokens").last().map(|(step, all)| all / step);
        let sizes = Vec::from_iter(self.runs.iter().filter_map(per_step));
        sizes.iter().any(|large| sizes.iter().any(|small| *large > UNEVEN_STEPS * small))
    }

    fn has_different_rows(&self) -> bool {
        let mut known = self.runs.iter().filter_map(|(_, run)| run.data_fingerprint.as_ref());
        let first = known.next();
        known.any(|other| Some(other) != first)
    }
}

fn drawn(runs: &[ComparedRun]) -> impl Iterator<Item = (usize, &ComparedRun)> {
    runs.iter().enumerate().take(MOST_CURVES)
}

/// Each task has a loss of its own, and so charts of its own.
fn by_task(runs: &[ComparedRun]) -> Vec<Selection<'_>> {
    let mut tasks = Vec::new();
    for (_, run) in drawn(runs) {
        if !tasks.contains(&run.task()) {
            tasks.push(run.task());
        }
    }
    let select = |task: &&str| Selection {
        runs: drawn(runs).filter(|(_, run)| run.task() == *task).collect(),
        suffix: if tasks.len() > 1 { format!(", {task}") } else { String::new() },
    };
    tasks.iter().map(select).collect()
}

pub fn of_runs(runs: &[ComparedRun], groups: &Groups, metrics: &[String]) -> Result<Vec<Drawing>> {
    evaluation(runs, groups, metrics).into_iter().chain(training(runs)).map(Chart::draw).collect()
}

fn training(runs: &[ComparedRun]) -> Vec<Chart> {
    let mut charts = Vec::new();
    for selection in by_task(runs) {
        let mut losses = Vec::from_iter(selection.by_step("Reward", "reward"));
        losses.extend(selection.by_step("Training loss", "loss"));
        if selection.has_uneven_steps() {
            let by_tokens = selection.chart("Training loss by tokens", |run| {
                let pairs = run.history.of("tokens").iter().zip(run.history.of("loss"));
                pairs.map(|((_, tokens), (_, loss))| (*tokens, *loss)).collect()
            });
            losses.extend(by_tokens.map(|chart| Chart { x_name: "tokens", ..chart }));
        }
        if selection.has_different_rows() {
            for chart in &mut losses {
                chart.remarks.push("Not all runs train on the same rows.".to_owned());
            }
        }
        charts.extend(losses);
    }
    let all = Selection { runs: drawn(runs).collect(), suffix: String::new() };
    charts.extend(all.by_step("Gradient norm, before clipping", "grad_norm"));
    charts.extend(
        all.by_step("Learning rate", "learning_rate").map(|chart| Chart { y: Scale::FromZero, ..chart }),
    );
    charts
}

/// A chart for each of the `metrics` that some run has evaluated more than once. The table has the rest.
fn evaluation(runs: &[ComparedRun], groups: &Groups, metrics: &[String]) -> Vec<Chart> {
    let mut charts = Vec::new();
    for selection in by_task(runs) {
        // The perplexity follows from the loss.
        for metric in metrics.iter().filter(|metric| *metric != "eval_perplexity") {
            if selection.runs.iter().all(|(_, run)| run.history.of(metric).len() < 2) {
                continue;
            }
            let Some(mut chart) = selection.by_step(metric, metric) else { continue };
            if metric != "eval_loss" {
                chart.y = Scale::Linear;
            }
            let shown = selection.runs.iter().filter(|(_, run)| !run.history.of(metric).is_empty());
            let mut own = Vec::from_iter(shown.filter_map(|(place, _)| groups.of_runs[*place]));
            own.sort_unstable();
            own.dedup();
            if own.len() > 1 {
                let letters = Vec::from_iter(own.into_iter().map(letter));
                chart.remarks.push(format!("Groups {} do not compare with each other.", letters.join(", ")));
            }
            charts.push(chart);
        }
    }
    charts
}
