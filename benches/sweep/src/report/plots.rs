//! SVG plots: bars for each layer beside the peer, and curves along each swept number.

use anyhow::Result;
use itertools::Itertools;
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::case::Kind;
use crate::run::{Row, Run, points, swept_axes};
use crate::text::{printable, slug};

const FONT: &str = "sans-serif";
const WIDTH: u32 = 900;
/// Okabe and Ito's colours, which colour-blind readers can tell apart. The first is ours.
const COLOURS: [RGBColor; 7] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
    RGBColor(0, 0, 0),
];
const PEER_COLOUR: RGBColor = RGBColor(150, 150, 150);
const GRID_COLOUR: RGBColor = RGBColor(228, 228, 228);

type Canvas<'a> = DrawingArea<SVGBackend<'a>, Shift>;

/// The name and the text of each file.
pub fn draw(run: &Run) -> Result<Vec<(String, String)>> {
    let mut files = Vec::new();
    let mut stems = Vec::new();
    for suite in run.suites() {
        let timed = suite
            .iter()
            .copied()
            .filter(|row| row.gflops().is_some())
            .collect_vec();
        let Some(first) = timed.first() else { continue };
        let swept = swept_axes(&suite);
        let title = format!(
            "{}: {}",
            first.suite,
            first.settings.label(|axis| !swept.contains(&axis))
        );
        let titles = [title.as_str(), &run.machine.cpu];
        let mut stem = slug(&first.suite);
        while stems.contains(&stem) {
            stem.push('_');
        }

        let height = 150
            + timed.len() as u32
                * if timed.iter().any(|row| row.peer.is_some()) {
                    30
                } else {
                    20
                };
        files.push((
            format!("{stem}-layers.svg"),
            picture(height, titles, |canvas| bars(canvas, &timed, &swept))?,
        ));
        for axis in &swept {
            let curves = curves(&suite, axis, &swept);
            if !curves.is_empty() {
                files.push((
                    format!("{stem}-{axis}.svg"),
                    picture(520, titles, |canvas| lines(canvas, axis, &curves))?,
                ));
            }
        }
        stems.push(stem);
    }
    Ok(files)
}

fn picture(
    height: u32,
    [title, subtitle]: [&str; 2],
    paint: impl Fn(&Canvas) -> Result<()>,
) -> Result<String> {
    let mut svg = String::new();
    {
        let canvas = SVGBackend::with_string(&mut svg, (WIDTH, height)).into_drawing_area();
        canvas.fill(&WHITE)?;
        canvas.draw_text(&shortened(title, 110), &(FONT, 19).into(), (15, 12))?;
        canvas.draw_text(&shortened(subtitle, 110), &(FONT, 15).into(), (15, 36))?;
        paint(&canvas.margin(60, 10, 10, 20))?;
        canvas.present()?;
    }
    Ok(svg)
}

fn shortened(text: &str, most: usize) -> String {
    let excess = text.chars().count().saturating_sub(most);
    // Layers of one network differ at the end of their names.
    let kept = if excess == 0 {
        text.to_owned()
    } else {
        format!("…{}", text.chars().skip(excess + 1).join(""))
    };
    printable(&kept)
}

/// A legend outside the chart, where it hides nothing.
fn legend_entry(canvas: &Canvas, (x, y): (i32, i32), name: &str, colour: RGBColor) -> Result<()> {
    canvas.draw(&Rectangle::new(
        [(x, y - 5), (x + 14, y + 5)],
        colour.filled(),
    ))?;
    Ok(canvas.draw_text(&shortened(name, 60), &anchored(HPos::Left), (x + 20, y))?)
}

fn anchored(side: HPos) -> TextStyle<'static> {
    TextStyle::from((FONT, 15)).pos(Pos::new(side, VPos::Center))
}

fn bars(canvas: &Canvas, rows: &[&Row], swept: &[&str]) -> Result<()> {
    let label = |row: &&Row| {
        format!(
            "{} {}",
            row.name,
            row.settings.label(|axis| swept.contains(&axis))
        )
    };
    let labels = rows
        .iter()
        .map(|row| shortened(label(row).trim_end(), 64))
        .collect_vec();
    let label_width = labels
        .iter()
        .map(|label| label.chars().count() as i32 * 7 + 10)
        .max()
        .unwrap_or(0);
    let fastest = rows
        .iter()
        .flat_map(|row| [row.gflops(), row.peer_gflops()])
        .flatten()
        .fold(1e-9, f64::max);
    let mut chart = ChartBuilder::on(canvas)
        .margin_top(24)
        .margin_left(label_width)
        .x_label_area_size(44)
        .build_cartesian_2d(0.0..fastest * 1.12, rows.len() as f64..0.0)?;
    let mut mesh = chart.configure_mesh();
    mesh.disable_y_mesh()
        .bold_line_style(GRID_COLOUR)
        .max_light_lines(0)
        .label_style((FONT, 15));
    mesh.x_desc("GFLOP/s").x_label_formatter(&round).draw()?;

    let area = chart.plotting_area();
    for (index, (row, label)) in rows.iter().zip(labels).enumerate() {
        let top = index as f64;
        let ours = row.gflops().unwrap_or(0.0);
        let peer = row.peer_gflops();
        let split = top + if peer.is_some() { 0.5 } else { 0.88 };
        area.draw(&Rectangle::new(
            [(0.0, top + 0.12), (ours, split)],
            COLOURS[0].filled(),
        ))?;
        area.draw(
            &(EmptyElement::at((0.0, top + 0.5))
                + Text::new(label, (-8, 0), anchored(HPos::Right))),
        )?;
        if let Some(peer) = peer {
            area.draw(&Rectangle::new(
                [(0.0, split), (peer, top + 0.88)],
                PEER_COLOUR.filled(),
            ))?;
            let speedup = Text::new(format!("{:.2}x", ours / peer), (6, 0), anchored(HPos::Left));
            area.draw(&(EmptyElement::at((ours.max(peer), split)) + speedup))?;
        }
    }
    legend_entry(canvas, (label_width, 10), "conv-gemm", COLOURS[0])?;
    if rows.iter().any(|row| row.peer.is_some()) {
        legend_entry(
            canvas,
            (label_width + 120, 10),
            rows[0].peer_name(),
            PEER_COLOUR,
        )?;
    }
    Ok(())
}

/// Drops the noise of binary fractions from a tick.
fn round(value: &f64) -> String {
    ((value * 1e3).round() / 1e3).to_string()
}

struct Curve {
    name: String,
    is_peer: bool,
    /// The swept number, and GFLOP/s.
    points: Vec<(f64, f64)>,
}

/// The speed of the whole suite along `axis`, for each combination of the other settings. None if
/// it is not a number.
fn curves(suite: &[&Row], axis: &str, swept: &[&str]) -> Vec<Curve> {
    let is_product = suite[0].kind == Kind::Product;
    let totals = if is_product {
        suite.iter().copied().cloned().collect()
    } else {
        points(suite).map(Row::total).collect_vec()
    };
    let mut curves: Vec<Curve> = Vec::new();
    for row in &totals {
        let Some(x) = row
            .settings
            .axes()
            .iter()
            .find(|(name, _)| *name == axis)
            .and_then(|(_, x)| x.parse().ok())
        else {
            continue;
        };
        for (is_peer, gflops) in [(false, row.gflops()), (true, row.peer_gflops())] {
            let Some(gflops) = gflops else { continue };
            // Our algorithm and precision are nothing to the peer, so those timings of it make one
            // curve.
            let others = row.settings.label(|other| {
                other != axis
                    && swept.contains(&other)
                    && !(is_peer && ["algo", "precision"].contains(&other))
            });
            let parts = [
                if is_peer { row.peer_name() } else { "" },
                if is_product { &row.name } else { "" },
                &others,
            ];
            let name = parts.iter().filter(|part| !part.is_empty()).join(", ");
            let name = if name.is_empty() {
                "conv-gemm".into()
            } else {
                name
            };
            match curves.iter_mut().find(|curve| curve.name == name) {
                Some(curve) => curve.points.push((x, gflops)),
                None => curves.push(Curve {
                    name,
                    is_peer,
                    points: vec![(x, gflops)],
                }),
            }
        }
    }
    for curve in &mut curves {
        curve
            .points
            .sort_by(|a, b| a.0.total_cmp(&b.0).then(b.1.total_cmp(&a.1)));
        curve.points.dedup_by_key(|point| point.0);
    }
    curves.sort_by_key(|curve| curve.is_peer);
    curves
}

fn colour_of(curve: usize) -> RGBColor {
    let (red, green, blue) = Palette99::pick(curve).to_backend_color().rgb;
    COLOURS
        .get(curve)
        .copied()
        .unwrap_or(RGBColor(red, green, blue))
}

/// The speed-ups of one suite over one thread, for each number of cores.
pub struct Speedups {
    pub suite: String,
    pub factors: Vec<f64>,
}

/// Both axes are logarithmic, so that a perfect speed-up is the diagonal.
pub fn speedups(titles: [&str; 2], cores: &[usize], suites: &[Speedups]) -> Result<String> {
    let octaves = cores
        .iter()
        .map(|&cores| (cores as f64).log2())
        .collect_vec();
    let most = octaves.iter().copied().fold(1.0, f64::max);
    let factor = |octaves: &f64| round(&octaves.exp2());
    picture(560, titles, |canvas| {
        let (plot, legend) = canvas.split_horizontally(WIDTH - 240);
        let mut builder = ChartBuilder::on(&plot);
        builder.x_label_area_size(44).y_label_area_size(64);
        let mut chart = builder.build_cartesian_2d(0.0..most + 0.1, 0.0..most + 0.1)?;
        let mut mesh = chart.configure_mesh();
        mesh.bold_line_style(GRID_COLOUR)
            .max_light_lines(0)
            .label_style((FONT, 15));
        mesh.x_labels(most as usize + 1).y_labels(most as usize + 1);
        mesh.x_desc("cores")
            .y_desc("speed-up")
            .x_label_formatter(&factor)
            .y_label_formatter(&factor)
            .draw()?;
        chart.draw_series(LineSeries::new([(0.0, 0.0), (most, most)], PEER_COLOUR))?;
        legend_entry(&legend, (14, 10), "perfect", PEER_COLOUR)?;
        for (index, Speedups { suite, factors }) in suites.iter().enumerate() {
            let points = octaves
                .iter()
                .copied()
                .zip(factors.iter().map(|factor| factor.log2()));
            chart.draw_series(
                LineSeries::new(points, colour_of(index).filled().stroke_width(2)).point_size(3),
            )?;
            legend_entry(
                &legend,
                (14, 30 + 20 * index as i32),
                suite,
                colour_of(index),
            )?;
        }
        Ok(())
    })
}

fn lines(canvas: &Canvas, axis: &str, curves: &[Curve]) -> Result<()> {
    let points = || curves.iter().flat_map(|curve| &curve.points);
    let [right, top] = points().fold([1e-9_f64; 2], |[right, top], &(x, y)| {
        [right.max(x), top.max(y)]
    });
    let legend_width = curves
        .iter()
        .map(|curve| curve.name.chars().count().min(60) as u32 * 7 + 40)
        .max()
        .unwrap_or(0);
    let (plot, legend) = canvas.split_horizontally(canvas.dim_in_pixel().0 - legend_width);
    let mut chart = ChartBuilder::on(&plot)
        .x_label_area_size(44)
        .y_label_area_size(64)
        .build_cartesian_2d(0.0..right * 1.04, 0.0..top * 1.05)?;
    let mut mesh = chart.configure_mesh();
    mesh.bold_line_style(GRID_COLOUR)
        .max_light_lines(0)
        .label_style((FONT, 15));
    // No more ticks than whole numbers.
    mesh.x_labels(right.min(11.0) as usize + 1);
    mesh.x_desc(axis)
        .y_desc("GFLOP/s")
        .x_label_formatter(&round)
        .y_label_formatter(&round)
        .draw()?;

    let peers = curves.iter().filter(|curve| curve.is_peer).count();
    for (
        index,
        Curve {
            name,
            is_peer,
            points,
        },
    ) in curves.iter().enumerate()
    {
        let colour = if *is_peer && peers == 1 {
            PEER_COLOUR
        } else {
            colour_of(index)
        };
        chart.draw_series(
            LineSeries::new(points.iter().copied(), colour.filled().stroke_width(2)).point_size(3),
        )?;
        legend_entry(&legend, (14, 10 + 20 * index as i32), name, colour)?;
    }
    Ok(())
}
