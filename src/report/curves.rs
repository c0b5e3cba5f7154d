//! The charts of one run.

use super::axis::{Scale, can_place};
use super::chart::{COLORS, Chart, Drawing, Mark, Point, Series};
use super::history::History;
use super::numbers::rounded;
use crate::error::Result;

const MOST_POINTS: usize = 300;
/// A loss or a norm that spans more than this would hide its later course on a linear axis.
pub const WIDE: Scale = Scale::LogBeyond(50.0);
/// These have charts of their own, or follow from what has.
const COMMON: [&str; 7] = ["loss", "grad_norm", "learning_rate", "epoch", "tokens", "seconds", "perplexity"];

fn chart(title: &str, y: Scale, train: &[Point], eval: &[Point]) -> Chart {
    let names = if eval.is_empty() { ["", ""] } else { ["training", "evaluation"] };
    let eval_mark = if eval.len() == 1 { Mark::Dot } else { Mark::Line };
    let series = vec![
        Series::new(names[1], COLORS[1], eval_mark, eval, MOST_POINTS),
        Series::new(names[0], COLORS[0], Mark::Line, train, MOST_POINTS),
    ];
    let mut lost = train.iter().chain(eval).filter(|point| !can_place(point.1));
    let remarks = lost.next().map(|(step, _)| match lost.count() {
        0 => format!("The value at step {step} is not finite."),
        more => format!("The value at step {step} and {more} more are not finite."),
    });
    let figure =
        train.last().or(eval.last()).map_or(String::new(), |last| format!("last {}", rounded(last.1)));
    let remarks = remarks.into_iter().collect();
    Chart { title: title.to_owned(), figure, x_name: "step", x: Scale::Count, y, series, remarks }
}

pub fn of_run(history: &History) -> Result<Vec<Drawing>> {
    if history.names().next().is_none() {
        return Ok(Vec::new());
    }
    let evaluations = history.of("eval_loss");
    let mut charts = vec![chart("Loss", WIDE, history.of("loss"), evaluations)];
    charts.extend((evaluations.len() > 1).then(|| chart("Evaluation loss", WIDE, &[], evaluations)));
    charts.extend([
        chart("Gradient norm, before clipping", WIDE, history.of("grad_norm"), &[]),
        chart("Learning rate", Scale::FromZero, history.of("learning_rate"), &[]),
        chart("Speed, in tokens a second", Scale::FromZero, &history.speed(), &[]),
    ]);
    let mut seen = COMMON.to_vec();
    // What GRPO learns shows in these, and not in its loss.
    for (title, name) in [("Length of the answers", "completions/mean_length"), ("Reward", "reward")] {
        if !history.of(name).is_empty() {
            charts.insert(
                0,
                chart(title, Scale::Linear, history.of(name), history.of(&format!("eval_{name}"))),
            );
            seen.push(name);
        }
    }
    for name in history.names().map(|name| name.strip_prefix("eval_").unwrap_or(name)) {
        let (train, eval) = (history.of(name), history.of(&format!("eval_{name}")));
        // A single evaluation is in the table.
        if !seen.contains(&name) && (!train.is_empty() || eval.len() > 1) {
            charts.push(chart(name, Scale::Linear, train, eval));
        }
        seen.push(name);
    }
    charts.into_iter().map(Chart::draw).collect()
}
