//! `--metrics`: an instance's status for Prometheus.

use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use hyper::{Method, Request, Response, StatusCode, header, server::conn::http1, service::service_fn};
use prometheus::proto::{Bucket, Counter, Gauge, Histogram, LabelPair, Metric, MetricFamily, MetricType};
use tokio::sync::Semaphore;
use uxdp_core::{Error, Plain, Result};
use uxdp_io::DropReason;

use crate::state::TypedMap;
use crate::{Instance, MapStatus, QUANTILES, Status, WorkerStatus};

/// What a client is allowed: time, the size of its request, and company.
const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REQUEST: usize = 16 << 10;
const MAX_CLIENTS: usize = 64;
/// The buckets of burst times end at these powers of two, in nanoseconds: from 128 ns to about a second.
const BURST_OCTAVES: std::ops::RangeInclusive<u32> = 7..=30;
/// The most series that one map's contents may become.
const MAX_SERIES: usize = 100_000;

/// The metrics so far, by name.
#[derive(Default)]
struct Families(indexmap::IndexMap<&'static str, MetricFamily>);

impl Families {
    fn series(
        &mut self,
        name: &'static str,
        help: &str,
        kind: MetricType,
        labels: &[(&str, &str)],
    ) -> &mut Metric {
        let family = self.0.entry(name).or_default();
        family.set_name(format!("uxdp_{name}"));
        family.set_help(help.into());
        family.set_field_type(kind);
        let pair = |(name, value): &(&str, &str)| {
            let mut pair = LabelPair::default();
            pair.set_name(name.to_string());
            pair.set_value(Plain(value).to_string());
            pair
        };
        family.mut_metric().push_mut(Metric::from_label(labels.iter().map(pair).collect()))
    }

    /// A counter if its name ends in `_total`, and otherwise a gauge.
    fn add(&mut self, name: &'static str, help: &str, labels: &[(&str, &str)], value: f64) {
        let (mut counter, mut gauge) = (Counter::default(), Gauge::default());
        counter.set_value(value);
        gauge.set_value(value);
        match name.ends_with("_total") {
            true => self.series(name, help, MetricType::COUNTER, labels).set_counter(counter),
            false => self.series(name, help, MetricType::GAUGE, labels).set_gauge(gauge),
        }
    }

    fn add_worker(&mut self, WorkerStatus { counts, cpu }: &WorkerStatus) {
        let cpu = ("cpu", &*cpu.to_string());
        for (name, count, help) in [
            ("packets_total", counts.packets, "Packets that the program ran on."),
            ("hot_packets_total", counts.hot_packets, "Packets that finished on a hot path."),
            ("sent_total", counts.sent, "Frames that left through a port."),
            ("passed_total", counts.passed, "Frames that were handed to the host."),
            ("copies_total", counts.copies, "Further frames that broadcasts made."),
            ("from_host_total", counts.from_host, "Frames that the host sent through a DPDK port."),
            ("delivered_total", counts.delivered, "Frames that reached the application."),
            (
                "from_application_total",
                counts.from_application,
                "Frames that the application answered, passed, forwarded or made.",
            ),
        ] {
            self.add(name, help, &[cpu], count as f64);
        }
        for (action, count) in &counts.actions {
            self.add(
                "actions_total",
                "Packets by the program's verdict.",
                &[cpu, ("action", action)],
                *count as f64,
            );
        }
        // A series that starts at zero shows its first rise.
        for reason in DropReason::ALL.iter().map(|reason| reason.name()) {
            let (help, count) =
                ("Frames that were lost other than by the program's verdict.", counts.drops.get(reason));
            self.add("drops_total", help, &[cpu, ("reason", reason)], count.copied().unwrap_or(0) as f64);
        }
        for (activity, seconds) in &counts.time {
            let help = "Time spent busy with frames, polling for them, and asleep.";
            self.add("worker_seconds_total", help, &[cpu, ("activity", activity)], *seconds);
        }

        let (times, mut histogram) = (counts.jitter.times(), Histogram::default());
        let bucket = |bits: u32| {
            let mut bucket = Bucket::default();
            bucket.set_upper_bound((1u64 << bits) as f64 / 1e9);
            bucket.set_cumulative_count(times.count_within(1 << bits));
            bucket
        };
        histogram.set_bucket(BURST_OCTAVES.map(bucket).collect());
        histogram.set_sample_count(times.count());
        histogram.set_sample_sum(counts.jitter.seconds.unwrap_or(0.0));
        let help = "The time to receive, run and send a burst.";
        self.series("burst_seconds", help, MetricType::HISTOGRAM, &[cpu]).set_histogram(histogram);
        for (share, time) in QUANTILES.into_iter().filter_map(|share| Some((share, times.quantile(share)?))) {
            let help = "Quantiles of the bursts' times since the start.";
            self.add(
                "burst_quantile_seconds",
                help,
                &[cpu, ("quantile", &share.to_string())],
                time as f64 / 1e9,
            );
        }
    }

    fn add_map(&mut self, map: &MapStatus) {
        for (name, value, help) in [
            ("map_entries", map.entries.map(u64::from), "Entries in a map that counts them."),
            ("map_max_entries", Some(map.max_entries.into()), "A map's capacity."),
            ("map_memory_bytes", Some(map.memory), "The memory that a map has touched."),
            ("map_lost_events_total", map.lost, "Events that found a map's buffer full."),
        ] {
            value.into_iter().for_each(|value| self.add(name, help, &[("map", &map.name)], value as f64));
        }
    }

    fn add_contents(&mut self, map: &TypedMap) {
        let (name, numbers) = (("map", &*map.spec.name), map.numbers(MAX_SERIES));
        let help =
            "1 if all of a map's numbers are in uxdp_map_value, and 0 if it has too many or cannot be read.";
        self.add("map_exported", help, &[name], f64::from(numbers.is_some()));
        for (key, field, number) in numbers.into_iter().flatten() {
            let help = "A number in a map that was named with --metrics-map, summed over the CPUs.";
            self.add("map_value", help, &[name, ("key", &key), ("field", &field)], number);
        }
    }

    fn add_instance(&mut self, status: &Status) {
        let program = [("program", &*status.program), ("version", env!("CARGO_PKG_VERSION"))];
        self.add("info", "The program that runs.", &program, 1.0);
        self.add(
            "healthy",
            "1 while uxdp serves all its ports, and has any.",
            &[],
            f64::from(status.ailment().is_none()),
        );
        for counts in &status.traffic {
            let interface = [("interface", &*counts.interface)];
            self.add(
                "received_packets_total",
                "Frames that workers took from an interface.",
                &interface,
                counts.packets as f64,
            );
            self.add("received_bytes_total", "The bytes of those frames.", &interface, counts.bytes as f64);
        }
        for (link, (action, count)) in
            status.chain.iter().flat_map(|link| std::iter::repeat(link).zip(&link.actions))
        {
            let labels = [("program", &*link.program), ("action", action)];
            self.add(
                "chain_actions_total",
                "Packets by the verdict of each program in a chain.",
                &labels,
                *count as f64,
            );
        }
        let Some(fallback) = &status.fallback else { return };
        for (name, value, help) in [
            (
                "kernel_packets_total",
                status.kernel_packets as f64,
                "Packets that the kernel ran the program on instead.",
            ),
            ("kernel_copy_lag_seconds", fallback.lag_seconds, "How old the kernel's copy of a map may be."),
            (
                "outside_write_lag_seconds",
                fallback.outside_lag_seconds,
                "How long a write to the kernel's copy may have waited.",
            ),
        ] {
            self.add(name, help, &[], value);
        }
    }
}

fn render(status: &Status, maps: &[TypedMap]) -> prometheus::Result<String> {
    let mut all = Families::default();
    all.add_instance(status);
    status.workers.iter().for_each(|worker| all.add_worker(worker));
    status.maps.iter().for_each(|map| all.add_map(map));
    maps.iter().for_each(|map| all.add_contents(map));
    prometheus::TextEncoder.encode_to_string(&Vec::from_iter(all.0.into_values()))
}

fn answer<B>(
    request: &Request<B>,
    instance: &dyn Instance,
    maps: &[String],
) -> std::io::Result<Response<String>> {
    let (status, body) = match (request.method(), request.uri().path()) {
        (&Method::GET | &Method::HEAD, "/metrics" | "/") => {
            // A control plane may not have made its map yet.
            let maps: Vec<_> = maps.iter().flat_map(|name| instance.maps().find(name)).collect();
            (StatusCode::OK, render(&instance.status(), &maps).map_err(std::io::Error::other)?)
        }
        (&Method::GET | &Method::HEAD, _) => {
            (StatusCode::NOT_FOUND, "The counters are at /metrics.\n".into())
        }
        _ => (StatusCode::METHOD_NOT_ALLOWED, String::new()),
    };
    let response = Response::builder()
        .status(status)
        .header(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8");
    response.body(body).map_err(std::io::Error::other)
}

/// The socket that metrics are served on. Clients wait until it [serves](Self::serve).
pub struct Metrics(TcpListener);

impl Metrics {
    /// Takes the address.
    pub fn bind(address: SocketAddr) -> Result<Self> {
        TcpListener::bind(address)
            .map(Self)
            .map_err(Error::system(format_args!("serve the metrics at {address}")))
    }

    /// Answers on a thread of its own, until the process ends. The numbers in these `maps` are served too.
    pub fn serve(self, instance: Arc<dyn Instance>, maps: Vec<String>) -> std::io::Result<()> {
        log::info!("metrics at http://{}/metrics", self.0.local_addr()?);
        self.0.set_nonblocking(true)?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let listener = runtime.block_on(async { tokio::net::TcpListener::from_std(self.0) })?;
        let accept = async move {
            let permits = Arc::new(Semaphore::new(MAX_CLIENTS));
            while let Ok(permit) = permits.clone().acquire_owned().await {
                let (Ok((client, _)), instance, maps) =
                    (listener.accept().await, instance.clone(), maps.clone())
                else {
                    // Out of descriptors, most likely.
                    tokio::time::sleep(Duration::from_millis(10)).await;
                    continue;
                };
                let service =
                    service_fn(move |request| std::future::ready(answer(&request, &*instance, &maps)));
                let connection = http1::Builder::new()
                    .keep_alive(false)
                    .half_close(true)
                    .max_buf_size(MAX_REQUEST)
                    .serve_connection(hyper_util::rt::TokioIo::new(client), service);
                tokio::spawn(async move {
                    (tokio::time::timeout(TIMEOUT, connection).await.is_ok(), drop(permit))
                });
            }
        };
        std::thread::Builder::new()
            .name("uxdp-metrics".into())
            .spawn(move || runtime.block_on(accept))
            .map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_stay_inside_their_labels() {
        let map = MapStatus { name: "a\"} 1\nevil{\\".into(), max_entries: 4, ..MapStatus::default() };
        let text = render(&Status { maps: vec![map], ..Status::default() }, &[]).unwrap();
        assert!(text.contains(r#"uxdp_map_max_entries{map="a\"} 1\\nevil{\\"} 4"#), "{text}");
    }
}
