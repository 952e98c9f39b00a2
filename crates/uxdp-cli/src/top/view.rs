//! One picture of `uxdp top`. It is laid out for 80 columns and 24 rows, and uses more if there are.

use std::collections::VecDeque;

use ratatui::buffer::Buffer;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Color, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Block, Borders, Paragraph, RenderDirection, Row, Sparkline, Table, Widget};
use uxdp_control::{Change, MapStatus, Status};
use uxdp_core::Plain;

use crate::report::{self, QUANTILE_NAMES, bar, rate, text};

/// One for each verdict.
const RATE_ROWS: u16 = 5;
const GRAPH_ROWS: u16 = 2;
/// A table's rule and its titles.
const HEADING: u16 = 2;

pub struct View<'a> {
    pub status: &'a Status,
    pub change: &'a Change,
    /// Packets a second, the latest first.
    pub rates: &'a VecDeque<u64>,
    pub scroll: usize,
    /// Whether it has a graph and takes keys.
    pub is_live: bool,
}

fn right<'a>(text: impl Into<Line<'a>>) -> Line<'a> {
    text.into().right_aligned()
}

/// In at most 11 cells, for a number that is cut off would mislead.
fn amount(count: Option<u32>) -> String {
    count
        .filter(|count| *count >= 1_000_000_000)
        .map_or_else(|| report::number(count), |count| format!("{:.2}e9", f64::from(count) / 1e9))
}

/// In at most 8 cells.
fn size(bytes: u64) -> String {
    let step = ((bytes / 9).max(1).ilog2() / 10).min(4);
    format!("{} {}", bytes >> (10 * step), ["B", "KiB", "MiB", "GiB", "TiB"][step as usize])
}

/// A bar and its number, in a colour that warns as it fills.
fn gauge(share: f64, cells: usize) -> Line<'static> {
    let colour = match share {
        ..0.7 => Color::Green,
        ..0.9 => Color::Yellow,
        _ => Color::Red,
    };
    let (filled, number) = (bar(share, cells), format!("{:>4.0}%", 100.0 * share));
    let rest = "·".repeat(cells - filled.chars().count());
    Line::from(vec![filled.fg(colour), rest.dim(), number.into()])
}

fn section(title: &str) -> Block<'_> {
    Block::new()
        .borders(Borders::TOP)
        .border_style(Color::DarkGray)
        .title(Span::from(format!("{title} ")).bold().fg(Color::Reset))
}

fn rates_table<'a>(
    title: &'a str,
    rates: impl IntoIterator<Item = (&'a str, f64)>,
    colour: Color,
) -> Table<'a> {
    let row = |(name, each): (&str, f64)| {
        let row = Row::new([Plain(name).to_string().into(), right(rate(each))]);
        if each > 0.0 { row.fg(colour) } else { row.dim() }
    };
    Table::new(rates.into_iter().map(row), [Fill(1), Length(11)]).block(section(title))
}

/// The rows from `scroll` on, or the last that fill the area.
fn scrolled<'a, const N: usize>(
    title: &'a str,
    columns: [(Line<'a>, Constraint); N],
    rows: Vec<Row<'a>>,
    (scroll, area): (usize, Rect),
) -> Table<'a> {
    let (total, room) = (rows.len(), usize::from(area.height.saturating_sub(HEADING)));
    let first = scroll.min(total.saturating_sub(room));
    let part = (total > room).then(|| right(format!(" {} to {} of {total}", first + 1, first + room)));
    let (titles, widths): (Vec<_>, Vec<_>) = columns.into_iter().unzip();
    let block = section(title).title(part.unwrap_or_default());
    Table::new(rows.into_iter().skip(first), widths).header(Row::new(titles).dim()).block(block)
}

impl View<'_> {
    /// The numbers of workers and of maps.
    fn rows(&self) -> [u16; 2] {
        [self.change.workers.len(), self.status.maps.len()].map(|count| count.min(10_000) as u16)
    }

    fn fixed_rows(&self) -> [u16; 4] {
        [1, 1 + RATE_ROWS, u16::from(self.is_live) * (1 + GRAPH_ROWS), u16::from(self.is_live)]
    }

    /// The height at which all shows.
    pub fn height(&self) -> u16 {
        self.fixed_rows().iter().sum::<u16>() + self.rows().iter().map(|rows| HEADING + rows).sum::<u16>()
    }

    fn areas(&self, area: Rect) -> [Rect; 6] {
        let ([title, rates, graph, keys], [workers, maps]) =
            (self.fixed_rows(), self.rows().map(|rows| HEADING + rows));
        let room = area.height.saturating_sub(title + rates + graph + keys);
        // Each table gets half of the room, and what the other does not need.
        let workers = workers.min(room.saturating_sub(maps).max(room / 2));
        Layout::vertical([title, rates, graph, workers, room - workers, keys].map(Length)).areas(area)
    }

    /// How far the tables can scroll.
    pub fn hidden_rows(&self, area: Rect) -> usize {
        let ([.., workers, maps, _], rows) = (self.areas(area), self.rows());
        (HEADING + rows[0])
            .saturating_sub(workers.height)
            .max((HEADING + rows[1]).saturating_sub(maps.height))
            .into()
    }

    fn title(&self, area: Rect, buffer: &mut Buffer) {
        let status = self.status;
        let (name, program, ports) = (text(&status.name), Plain(&status.program), text(&status.ports));
        let uptime = format!(" up {}", report::uptime(status));
        let [left, end] = Layout::horizontal([Fill(1), Length(uptime.len() as u16)]).areas(area);
        Line::from(vec![name.bold(), format!(": `{program}` on {ports}").into()]).render(left, buffer);
        uptime.dim().render(end, buffer);
    }

    fn rates(&self, area: Rect, buffer: &mut Buffer) {
        let (change, [flow, verdicts, losses]) =
            (self.change, Layout::horizontal([Fill(1); 3]).spacing(2).areas(area));
        let mut lost = change.rates(&change.counts.drops);
        lost.sort_by(|one, other| other.1.total_cmp(&one.1));
        let counts = &change.counts;
        let flows = [
            ("packets", counts.packets),
            ("sent", counts.sent),
            ("passed", counts.passed),
            ("delivered", counts.delivered),
        ];
        let flows = flows.map(|(name, count)| (name, change.rate(count)));
        let total = ("lost", lost.iter().fold(0.0, |sum, (_, each)| sum + each));
        rates_table("Rates", flows.into_iter().chain([total]), Color::Reset).render(flow, buffer);
        rates_table("Verdicts", change.rates(&change.counts.actions), Color::Reset).render(verdicts, buffer);
        if lost.is_empty() {
            Paragraph::new("none so far".dim()).block(section("Lost, by reason")).render(losses, buffer);
        } else {
            rates_table("Lost, by reason", lost, Color::Red).render(losses, buffer);
        }
    }

    fn graph(&self, area: Rect, buffer: &mut Buffer) {
        let shown: Vec<_> = self.rates.iter().copied().take(area.width.into()).collect();
        let peak = right(format!(" peak {}", rate(shown.iter().copied().max().unwrap_or(0) as f64)));
        let graph = Sparkline::default().data(shown).direction(RenderDirection::RightToLeft).cyan();
        graph.block(section("Packets").title(peak)).render(area, buffer);
    }

    fn workers(&self, area: Rect, buffer: &mut Buffer) {
        let row = |(cpu, worker): &(u32, Change)| {
            let lost = worker.rate(worker.counts.drops.values().sum());
            let [median, tail, far_tail, _] = report::quantiles(&worker.counts.jitter.times()).map(right);
            let lost = if lost > 0.0 { rate(lost).red() } else { "-".dim() };
            let (cpu, packets) = (right(cpu.to_string()), right(rate(worker.packet_rate())));
            Row::new([cpu, packets, gauge(worker.load(), 20), median, tail, far_tail, right(lost)])
        };
        let [median, tail, far_tail, _] = QUANTILE_NAMES.map(|name| (right(name), Length(7)));
        let columns = [
            (right("CPU"), Length(3)),
            (right("packets"), Length(11)),
            ("load: busy with frames".into(), Length(25)),
            median,
            tail,
            far_tail,
            (right("lost"), Length(14)),
        ];
        let rows = self.change.workers.iter().map(row).collect();
        scrolled("Workers and burst times", columns, rows, (self.scroll, area)).render(area, buffer);
    }

    fn maps(&self, area: Rect, buffer: &mut Buffer) {
        let fill = |map: &MapStatus| Some(f64::from(map.entries?) / f64::from(map.max_entries.max(1)));
        let row = |map: &MapStatus| {
            let [entries, capacity] = [map.entries, Some(map.max_entries)].map(|count| right(amount(count)));
            let (fill, memory) = (fill(map).map(|share| gauge(share, 6)), right(size(map.memory)));
            Row::new([
                Plain(&map.name).to_string().into(),
                Plain(&map.kind).to_string().into(),
                entries,
                capacity,
                fill.unwrap_or_default(),
                memory,
            ])
        };
        let columns = [
            ("name".into(), Fill(1)),
            ("type".into(), Length(15)),
            (right("entries"), Length(11)),
            (right("capacity"), Length(11)),
            ("fill".into(), Length(11)),
            (right("memory"), Length(8)),
        ];
        // Those that can fill up come first, in a steady order.
        let mut maps: Vec<_> = self.status.maps.iter().collect();
        maps.sort_by_key(|map| fill(map).is_none());
        scrolled("Maps", columns, maps.into_iter().map(row).collect(), (self.scroll, area))
            .render(area, buffer);
    }
}

impl Widget for View<'_> {
    fn render(self, area: Rect, buffer: &mut Buffer) {
        let [title, rates, graph, workers, maps, keys] = self.areas(area);
        self.title(title, buffer);
        self.rates(rates, buffer);
        self.graph(graph, buffer);
        self.workers(workers, buffer);
        self.maps(maps, buffer);
        let scrolls = if self.hidden_rows(area) > 0 { "  ↑↓ scroll" } else { "" };
        format!("q quit{scrolls}").dim().render(keys, buffer);
    }
}

#[cfg(test)]
mod tests {
    use uxdp_control::WorkerStatus;

    use super::*;

    #[test]
    fn numbers_fit_their_columns() {
        assert_eq!(
            [0, 9215, 9216, 48 << 20, 1 << 40].map(size),
            ["0 B", "9215 B", "9 KiB", "48 MiB", "1024 GiB"]
        );
        assert_eq!([999_999_999, u32::MAX].map(|count| amount(Some(count))), ["999,999,999", "4.29e9"]);
    }

    #[test]
    fn any_size_shows_only_text_and_scrolls_to_the_last_row() {
        let map = |index| MapStatus {
            name: format!("\x1b[2Jmap{index}"),
            entries: Some(index),
            max_entries: 30,
            ..MapStatus::default()
        };
        let workers = (100..140).map(|cpu| WorkerStatus { cpu, ..WorkerStatus::default() }).collect();
        let status = Status {
            name: Some("a\x07".into()),
            workers,
            maps: (0..40).map(map).collect(),
            ..Status::default()
        };
        let (change, rates) = (Change::new(&Status::default(), &status), [5, 0, 9].into());
        for (width, height) in [(0, 0), (1, 1), (20, 8), (79, 13), (300, 200), (80, 24)] {
            let mut buffer = Buffer::empty(Rect::new(0, 0, width, height));
            let view = View { status: &status, change: &change, rates: &rates, scroll: 0, is_live: true };
            View { scroll: view.hidden_rows(buffer.area), ..view }.render(buffer.area, &mut buffer);
            let text: String = buffer.content.iter().map(|cell| cell.symbol()).collect();
            assert!(!text.contains(char::is_control));
            assert!(width < 80 || text.contains("139") && text.contains("[2Jmap39"), "{text}");
        }
    }
}
