//! `--svg`: a sweep's times, and under them the speed-up.

mod axis;

use std::ops::Range;
use std::path::Path;
use std::{io, iter};

use plotters::coord::Shift;
use plotters::prelude::*;
use sidestep_util::units::Bytes;

use self::axis::LogAxis;
use crate::destination;
use crate::failure::Failure;
use crate::statistics::Times;

const WIDTH: u32 = 860;
const LINE_HEIGHT: u32 = 22;
const TIMES_HEIGHT: u32 = 380;
const SPEEDUP_HEIGHT: u32 = 240;
const FONT: &str = "sans-serif";

/// Blue, orange and green that colour-blind readers can tell apart.
const COLOURS: [RGBColor; 3] = [RGBColor(0, 114, 178), RGBColor(213, 94, 0), RGBColor(0, 158, 115)];

type Drawn = Result<(), DrawingAreaErrorKind<io::Error>>;

/// A name, and a value for each size.
type Curve = (&'static str, Vec<f64>);

pub(crate) struct Chart {
    heading: Vec<String>,
    sizes: Vec<f64>,
    times: Vec<Curve>,
    speedups: Option<Curve>,
}

impl Chart {
    pub(crate) fn new(heading: Vec<String>, sizes: impl Iterator<Item = usize>) -> Self {
        let sizes = sizes.map(|size| size as f64).collect();
        Self { heading, sizes, times: Vec::new(), speedups: None }
    }

    /// Adds a side's curve, if it was timed.
    pub(crate) fn times(
        mut self,
        name: &'static str,
        times: impl Iterator<Item = Option<Times>>,
    ) -> Self {
        let medians: Option<_> = times.map(|times| Some(times?.median_us)).collect();
        self.times.extend(medians.map(|medians| (name, medians)));
        self
    }

    pub(crate) fn speedups(self, speedups: impl Iterator<Item = Option<f64>>) -> Self {
        Self { speedups: speedups.collect::<Option<_>>().map(|all| ("Speed-up", all)), ..self }
    }

    pub(crate) fn save(&self, path: &Path) -> Result<(), Failure> {
        let mut svg = String::new();
        self.draw(&mut svg).map_err(io::Error::other)?;
        Ok(destination::write(path, svg.as_bytes())?)
    }

    fn draw(&self, svg: &mut String) -> Drawn {
        let heading_height = LINE_HEIGHT * self.heading.len() as u32 + 12;
        let height =
            heading_height + TIMES_HEIGHT + self.speedups.as_ref().map_or(0, |_| SPEEDUP_HEIGHT);
        let page = SVGBackend::with_string(svg, (WIDTH, height)).into_drawing_area();
        page.fill(&WHITE)?;
        for (index, line) in self.heading.iter().enumerate() {
            let font = (FONT, if index == 0 { 22 } else { 16 }).into_font();
            let top = LINE_HEIGHT as i32 * index as i32 + if index == 0 { 12 } else { 16 };
            page.draw_text(&line.replace(char::is_control, " "), &font.into(), (16, top))?;
        }
        let (upper, lower) = page.split_vertically(heading_height).1.split_vertically(TIMES_HEIGHT);
        self.panel(&upper, "Median time (µs)", &self.times, None)?;
        if let Some(speedups) = &self.speedups {
            self.panel(&lower, speedups.0, std::slice::from_ref(speedups), Some(1.0))?;
        }
        page.present()
    }

    /// It has either a line at `level`, or a legend.
    fn panel(
        &self,
        area: &DrawingArea<SVGBackend, Shift>,
        title: &str,
        curves: &[Curve],
        level: Option<f64>,
    ) -> Drawn {
        let values = curves.iter().flat_map(|(_, values)| values).copied().chain(level);
        let mut plot = ChartBuilder::on(area)
            .margin(14)
            .margin_right(32)
            .x_label_area_size(40)
            .y_label_area_size(72)
            .build_cartesian_2d(LogAxis::of_sizes(&self.sizes), LogAxis::around(values))?;
        plot.configure_mesh()
            .label_style((FONT, 15))
            .light_line_style(TRANSPARENT)
            .bold_line_style(BLACK.mix(0.1))
            .x_desc("Bytes per peer")
            .y_desc(title)
            .x_label_formatter(&|&size| Bytes(size as u64).to_string())
            .y_label_formatter(&|&value| (value as f32).to_string())
            .draw()?;
        if let Some(level) = level {
            let Range { start, end } = plot.x_range();
            plot.draw_series(LineSeries::new([(start, level), (end, level)], BLACK.mix(0.7)))?;
        }
        for ((name, values), colour) in iter::zip(curves, COLOURS) {
            let style = colour.filled().stroke_width(2);
            let points = iter::zip(&self.sizes, values).map(|(&size, &value)| (size, value));
            plot.draw_series(LineSeries::new(points, style).point_size(3))?
                .label(*name)
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
        }
        if level.is_none() {
            plot.configure_series_labels()
                .position(SeriesLabelPosition::UpperLeft)
                .label_font((FONT, 16))
                .background_style(WHITE.mix(0.8))
                .draw()?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_stays_text_and_any_times_can_be_drawn() {
        for median_us in [0.0, 1.0, 1e15] {
            let mut svg = String::new();
            Chart::new(vec!["<script>R&D\x01".into()], iter::once(8))
                .times("Sidestep", iter::once(Some(Times { median_us, p99_us: 0.0 })))
                .speedups(iter::once(Some(1.0 / median_us)))
                .draw(&mut svg)
                .unwrap();
            assert!(svg.contains("&lt;script&gt;R&amp;D ") && !svg.contains("NaN"), "{svg}");
        }
    }
}
