//! Charts, as SVG from plotters. They hold only numbers: titles and legends are the page's, which escapes them.

use plotters::prelude::*;
use serde::Serialize;

use super::axis::{Axis, Scale, can_place};
use super::numbers;
use crate::error::{Error, Result};

/// About twice the size on the page, since plotters rounds to whole units.
const SIZE: (u32, u32) = (800, 420);
/// A line with more points than this has no dots.
const MOST_DOTS: usize = 16;
/// Each can be seen on both a light and a dark ground.
pub const COLORS: [RGBColor; 8] = [
    RGBColor(0x3b, 0x76, 0xf0),
    RGBColor(0xf0, 0x7f, 0x1a),
    RGBColor(0x14, 0xa3, 0x7f),
    RGBColor(0xdb, 0x4a, 0x8e),
    RGBColor(0x94, 0x62, 0xea),
    RGBColor(0x1f, 0xb0, 0xd4),
    RGBColor(0xb8, 0xa2, 0x14),
    RGBColor(0xb0, 0x64, 0x48),
];
pub const GREY: RGBColor = RGBColor(0x94, 0x9c, 0xab);

pub type Point = (f64, f64);

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Mark {
    Line,
    /// A line in the background.
    Faint,
    Dot,
    Ring,
}

pub struct Series {
    /// One with no name is not in the legend.
    name: String,
    color: RGBColor,
    mark: Mark,
    points: Vec<Point>,
    /// The outline of the values that the points are means of.
    band: Vec<Point>,
}

impl Series {
    /// Points that are not finite are left out. If over `most` remain, each stretch of them gives its mean.
    pub fn new(name: &str, color: RGBColor, mark: Mark, points: &[Point], most: usize) -> Self {
        let finite: Vec<_> = points.iter().copied().filter(|(x, y)| can_place(*x) && can_place(*y)).collect();
        let (mut points, mut lows, mut highs) = (Vec::new(), Vec::new(), Vec::new());
        for stretch in finite.chunks(finite.len().div_ceil(most).max(1)) {
            let (len, values) = (stretch.len() as f64, || stretch.iter().map(|point| point.1));
            let x = stretch.iter().map(|point| point.0 / len).sum();
            points.push((x, values().map(|value| value / len).sum()));
            lows.push((x, values().fold(f64::MAX, f64::min)));
            highs.push((x, values().fold(f64::MIN, f64::max)));
        }
        let band = lows.into_iter().chain(highs.into_iter().rev()).filter(|_| finite.len() > most).collect();
        Self { name: name.to_owned(), color, mark, points, band }
    }

    pub fn without_band(self) -> Self {
        Self { band: Vec::new(), ..self }
    }
}

#[derive(Default)]
pub struct Chart {
    pub title: String,
    /// Beside the title: the last value, or the like.
    pub figure: String,
    pub x_name: &'static str,
    pub x: Scale,
    pub y: Scale,
    /// The first is drawn on top.
    pub series: Vec<Series>,
    pub remarks: Vec<String>,
}

#[derive(Serialize)]
pub struct Drawing {
    title: String,
    figure: String,
    x_name: &'static str,
    svg: Option<String>,
    legend: Vec<(String, String, Mark)>,
    remarks: Vec<String>,
}

pub fn css(RGBColor(red, green, blue): RGBColor) -> String {
    format!("#{red:02x}{green:02x}{blue:02x}")
}

impl Chart {
    pub fn draw(mut self) -> Result<Drawing> {
        self.series.retain(|series| !series.points.is_empty());
        let points = self.series.iter().flat_map(|series| series.points.iter().chain(&series.band));
        let x = Axis::over(points.clone().map(|point| point.0), self.x);
        let y = Axis::over(points.map(|point| point.1), self.y);
        self.remarks.extend(y.is_log.then(|| "Log scale.".to_owned()));
        if self.series.iter().any(|series| !series.band.is_empty()) {
            self.remarks.push("The line is a mean; the band holds every value.".to_owned());
        }
        let svg = (!self.series.is_empty()).then(|| self.svg(x, y)).transpose();
        let svg = svg.map_err(|cause| Error::failure(format!("cannot draw `{}`: {cause}", self.title)))?;
        let named = self.series.into_iter().filter(|series| !series.name.is_empty());
        let legend = named.map(|series| (series.name, css(series.color), series.mark)).collect();
        Ok(Drawing {
            title: self.title,
            figure: self.figure,
            x_name: self.x_name,
            svg,
            legend,
            remarks: self.remarks,
        })
    }

    /// The style sheet colours the grid and the labels, and keeps their size the same at any width.
    fn svg(&self, x: Axis, y: Axis) -> Result<String, DrawingAreaErrorKind<std::io::Error>> {
        let mut svg = String::new();
        let area = SVGBackend::with_string(&mut svg, SIZE).into_drawing_area();
        let mut chart = (ChartBuilder::on(&area).margin_top(16).margin_right(30))
            .x_label_area_size(44)
            .y_label_area_size(100)
            .build_cartesian_2d(x, y)?;
        let label = |value: &f64| numbers::tick(*value);
        (chart.configure_mesh().disable_x_mesh().set_all_tick_mark_size(8))
            .bold_line_style(GREY)
            .axis_style(TRANSPARENT)
            .x_label_formatter(&label)
            .y_label_formatter(&label)
            .draw()?;
        for Series { color, mark, points, band, .. } in self.series.iter().rev() {
            let ink = color.mix(if *mark == Mark::Faint { 0.5 } else { 1.0 });
            chart.draw_series((!band.is_empty()).then(|| Polygon::new(band.clone(), color.mix(0.2))))?;
            let is_line = matches!(mark, Mark::Line | Mark::Faint);
            if is_line && points.len() > 1 {
                chart.draw_series(LineSeries::new(points.iter().copied(), ink))?;
            }
            if !is_line || points.len() == 1 || (points.len() <= MOST_DOTS && *mark == Mark::Line) {
                let style = if *mark == Mark::Ring { ink.into() } else { ink.filled() };
                let radius = if is_line && points.len() > 1 { 4 } else { 8 };
                chart.draw_series(points.iter().map(|point| Circle::new(*point, radius, style)))?;
            }
        }
        area.present()?;
        drop((chart, area));
        Ok(svg)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thinned_series_keeps_its_spikes_in_the_band() {
        let points = [(1.0, 1.0), (2.0, 9.0), (3.0, f64::NAN), (4.0, 2.0), (6.0, 4.0)];
        let series = Series::new("", GREY, Mark::Line, &points, 2);
        assert_eq!(series.points, [(1.5, 5.0), (5.0, 3.0)]);
        assert_eq!(series.band, [(1.5, 1.0), (5.0, 2.0), (5.0, 4.0), (1.5, 9.0)]);
        assert!(Series::new("", GREY, Mark::Line, &points, 4).band.is_empty());
    }
}
