//! `--metrics`: the counters in Prometheus's text format, over just enough HTTP.

use std::fmt::Write as _;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde_json::Value;
use uxdp::control::{QUANTILES, Reporter};
use uxdp::{DropReason, Plain};
use uxdp_profile::Change;

use crate::report::items;

/// What a client is allowed: time for its request, its size, and company.
const PATIENCE: Duration = Duration::from_secs(5);
const MAX_REQUEST: usize = 16 << 10;
const MAX_CLIENTS: usize = 64;
/// The buckets of burst times end at these powers of two, in nanoseconds: from 128 ns to about a second.
const BURST_OCTAVES: std::ops::RangeInclusive<u32> = 7..=30;

/// Each metric of a worker: its name, its key in the report, the label that tells its parts apart, and its help.
const OF_WORKERS: [(&str, &str, &str, &str); 10] = [
    ("packets_total", "packets", "", "Packets that the program ran on."),
    ("actions_total", "actions", "action", "Packets by the program's verdict."),
    ("sent_total", "sent", "", "Frames that left through a port."),
    ("passed_total", "passed", "", "Frames that were handed to the host."),
    ("copies_total", "copies", "", "Further frames that broadcasts made."),
    ("from_host_total", "from_host", "", "Frames that the host sent through a DPDK port."),
    ("delivered_total", "delivered", "", "Frames that reached the application."),
    (
        "from_application_total",
        "from_application",
        "",
        "Frames that the application answered, passed, forwarded or made.",
    ),
    ("drops_total", "drops", "reason", "Frames that were lost other than by the program's verdict."),
    (
        "worker_seconds_total",
        "time",
        "activity",
        "Time spent busy with frames, polling for them, and asleep.",
    ),
];

const OF_MAPS: [(&str, &str, &str); 4] = [
    ("map_entries", "entries", "Entries in a map that counts them."),
    ("map_max_entries", "max_entries", "A map's capacity."),
    ("map_memory_bytes", "memory", "The memory that a map has touched."),
    ("map_lost_events_total", "lost", "Events that found a map's buffer full."),
];

fn label(text: &Value) -> String {
    Plain(text.as_str().unwrap_or_default()).to_string().replace('\\', "\\\\").replace('"', "\\\"")
}

fn typed_heading(out: &mut String, name: &str, kind: &str, help: &str) -> std::fmt::Result {
    writeln!(out, "# HELP uxdp_{name} {help}\n# TYPE uxdp_{name} {kind}")
}

fn heading(out: &mut String, name: &str, help: &str) -> std::fmt::Result {
    typed_heading(out, name, if name.ends_with("_total") { "counter" } else { "gauge" }, help)
}

fn render_bursts(out: &mut String, report: &Value) -> std::fmt::Result {
    let workers = || {
        items(&report["workers"]).map(|worker| (&worker["cpu"], &worker["jitter"], Change::histogram(worker)))
    };
    typed_heading(out, "burst_seconds", "histogram", "The time to receive, run and send a burst.")?;
    for (cpu, jitter, times) in workers() {
        let limits = BURST_OCTAVES
            .map(|bits| (((1u64 << bits) as f64 / 1e9).to_string(), times.count_within(1 << bits)));
        for (limit, count) in limits.chain([("+Inf".into(), times.count())]) {
            writeln!(out, "uxdp_burst_seconds_bucket{{cpu=\"{cpu}\",le=\"{limit}\"}} {count}")?;
        }
        writeln!(out, "uxdp_burst_seconds_sum{{cpu=\"{cpu}\"}} {}", jitter["seconds"])?;
        writeln!(out, "uxdp_burst_seconds_count{{cpu=\"{cpu}\"}} {}", times.count())?;
    }
    heading(out, "burst_quantile_seconds", "Quantiles of the bursts' times since the start.")?;
    for (cpu, _, times) in workers() {
        for (share, time) in
            QUANTILES.into_iter().filter_map(|(share, _)| Some((share, times.quantile(share)?)))
        {
            writeln!(
                out,
                "uxdp_burst_quantile_seconds{{cpu=\"{cpu}\",quantile=\"{share}\"}} {}",
                time as f64 / 1e9
            )?;
        }
    }
    Ok(())
}

fn render(report: &Value) -> Result<String, std::fmt::Error> {
    let mut out = String::new();
    heading(&mut out, "info", "The program that runs.")?;
    writeln!(
        out,
        "uxdp_info{{program=\"{}\",version=\"{}\"}} 1",
        label(&report["program"]),
        env!("CARGO_PKG_VERSION")
    )?;
    for (name, key, part_label, help) in OF_WORKERS {
        heading(&mut out, name, help)?;
        for (cpu, value) in items(&report["workers"]).map(|worker| (&worker["cpu"], &worker[key])) {
            let parts: Vec<&str> = match value.as_object() {
                // A series that starts at zero shows its first rise.
                Some(_) if key == "drops" => DropReason::ALL.iter().map(|reason| reason.name()).collect(),
                Some(parts) => parts.keys().map(String::as_str).collect(),
                None => writeln!(out, "uxdp_{name}{{cpu=\"{cpu}\"}} {value}").map(|()| Vec::new())?,
            };
            for part in parts {
                writeln!(
                    out,
                    "uxdp_{name}{{cpu=\"{cpu}\",{part_label}=\"{part}\"}} {}",
                    value.get(part).unwrap_or(&0.into())
                )?;
            }
        }
    }
    render_bursts(&mut out, report)?;
    for (name, key, help) in OF_MAPS {
        heading(&mut out, name, help)?;
        for map in items(&report["maps"]).filter(|map| !map[key].is_null()) {
            writeln!(out, "uxdp_{name}{{map=\"{}\"}} {}", label(&map["name"]), map[key])?;
        }
    }
    Ok(out)
}

fn answer(mut client: &TcpStream, reporter: &Reporter) -> io::Result<()> {
    let (deadline, mut request, mut chunk) = (Instant::now() + PATIENCE, Vec::new(), [0; 1024]);
    while !request.ends_with(b"\r\n\r\n") && !request.ends_with(b"\n\n") {
        client.set_read_timeout(Some(deadline.saturating_duration_since(Instant::now())))?;
        match client.read(&mut chunk)? {
            len @ 1.. if request.len() < MAX_REQUEST => request.extend(&chunk[..len]),
            _ => return Ok(()),
        }
    }
    let request = String::from_utf8_lossy(&request);
    let mut words = request.split([' ', '?']);
    let (method, path) = (words.next(), words.next());
    let (status, body) = match (method, path) {
        (Some("GET" | "HEAD"), Some("/metrics" | "/")) => {
            ("200 OK", render(&reporter.report()).map_err(io::Error::other)?)
        }
        (Some("GET" | "HEAD"), _) => ("404 Not Found", "The counters are at /metrics.\n".into()),
        _ => ("405 Method Not Allowed", String::new()),
    };
    client.set_write_timeout(Some(PATIENCE))?;
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\nContent-Length: {}\r\nConnection: close\r\n\r\n",
        body.len()
    );
    client.write_all((head + if method == Some("HEAD") { "" } else { &body }).as_bytes())
}

pub struct Metrics(TcpListener);

impl Metrics {
    pub fn bind(address: SocketAddr) -> Result<Self> {
        TcpListener::bind(address).map(Self).with_context(|| format!("cannot serve the metrics at {address}"))
    }

    /// Answers until the process ends.
    pub fn serve(self, reporter: Reporter) -> io::Result<()> {
        log::info!("metrics at http://{}/metrics", self.0.local_addr()?);
        let reporter = Arc::new(reporter);
        let accept = move || {
            for client in self.0.incoming() {
                match (client, reporter.clone()) {
                    (Ok(client), reporter) if Arc::strong_count(&reporter) <= MAX_CLIENTS => {
                        let _or_turned_away =
                            std::thread::Builder::new().spawn(move || answer(&client, &reporter));
                    }
                    _ => std::thread::sleep(Duration::from_millis(10)),
                }
            }
        };
        std::thread::Builder::new().name("uxdp-metrics".into()).spawn(accept).map(drop)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn names_stay_inside_their_labels() {
        let report =
            serde_json::json!({"program": "p", "maps": [{"name": "a\"} 1\nevil{\\", "max_entries": 4}]});
        let text = super::render(&report).unwrap();
        assert!(text.contains(r#"uxdp_map_max_entries{map="a\"} 1\\nevil{\\"} 4"#), "{text}");
    }
}
