//! Whole programs, the kernel beside uxdp.
//!
//! A time is for one packet. `uxdp bench --helpers` times each helper and map operation.

use std::cell::LazyCell;
use std::time::Duration;

use criterion::{Criterion, SamplingMode};
use uxdp::compare::Comparison;
use uxdp::{Frames, Object};
use uxdp_testkit::{clang, workloads};

/// Measures both sides with what `prepare` returns, which takes the side and a number of packets.
fn compare<T: FnMut(bool, u64) -> uxdp::Result<f64>>(
    criterion: &mut Criterion,
    name: &str,
    prepare: impl FnOnce() -> T,
) {
    let (mut time, mut group) = (LazyCell::new(prepare), criterion.benchmark_group(name));
    for (side, in_kernel) in [("kernel", true), ("uxdp", false)] {
        group.sampling_mode(SamplingMode::Flat).bench_function(side, |bencher| {
            let time = LazyCell::force_mut(&mut time);
            bencher.iter_custom(|packets| {
                let nanoseconds = time(in_kernel, packets.clamp(100_000, 1_000_000)).unwrap();
                // Criterion cannot show a cost that is lost in the noise as zero.
                Duration::from_secs_f64((nanoseconds.max(0.01) * packets as f64).max(1.0) / 1e9)
            });
        });
    }
}

fn examples(criterion: &mut Criterion) {
    for name in ["macswap", "counter", "ping", "firewall", "balancer", "nat", "router"] {
        let object = LazyCell::new(|| Object::from_bytes(&clang::example(name)).unwrap());
        compare(criterion, &format!("example/{name}"), || {
            let (workload, mut frames) = (workloads::generate(name, 1000, 64).unwrap(), Frames::new());
            workload.frames.iter().for_each(|frame| frames.push(frame).unwrap());
            let comparison =
                Comparison::new(&object, name, frames).setup(|loaded| loaded.load_state(&workload.state));
            let mut timer = comparison.timer(&[0]).unwrap();
            move |in_kernel, packets| timer.time(in_kernel, packets)
        });
        criterion
            .bench_function(&format!("compile/{name}"), |bencher| bencher.iter(|| object.load().unwrap()));
    }
}

/// rbpf has no maps and no `xdp_md`. So it gets programs without helpers, built for a context of
/// two whole pointers, and both sides run them over the same frames in place.
fn rbpf(criterion: &mut Criterion) {
    let bodies = [
        ("macswap", "swap_macs(data); return XDP_TX;"),
        (
            "checksum",
            "__u64 sum = 0; for (int i = 0; i < 32; i++) sum += ((__u16 *)data)[i]; return fold_checksum(sum) ? XDP_DROP : XDP_TX;",
        ),
    ];
    for (name, body) in bodies {
        let compile = |context: &str| {
            let start = "void *data = (void *)(long)ctx->data; if (data + 64 > (void *)(long)ctx->data_end) return 0;";
            clang::compile(
                &format!(
                    "#include \"common.h\"\nstruct wide {{ void *data, *data_end; }};\nSEC(\"xdp\") int test(struct {context} *ctx) {{ {start} {body} }}"
                ),
                &["-mcpu=v2"],
            )
        };
        let (mut group, mut packets) =
            (criterion.benchmark_group(format!("rbpf/{name}")), vec![[7u8; 64]; 64]);
        group.throughput(criterion::Throughput::Elements(64)).bench_function("rbpf", |bencher| {
            let program =
                uxdp_core::ObjectFile::parse(&compile("wide")).unwrap().relocate("test").unwrap().unwrap();
            let mut machine = rbpf::EbpfVmMbuff::new(Some(bytemuck::cast_slice(&program.insns))).unwrap();
            machine.jit_compile().unwrap();
            let mut run = |packet: &mut [u8; 64]| {
                let mut context = [packet.as_mut_ptr() as u64, packet.as_mut_ptr() as u64 + 64];
                // SAFETY: the program checks its bounds against this context.
                unsafe { machine.execute_program_jit(packet, bytemuck::bytes_of_mut(&mut context)) }.unwrap()
            };
            bencher.iter(|| packets.iter_mut().map(&mut run).sum::<u64>());
        });
        group.bench_function("uxdp", |bencher| {
            let mut runner = Object::from_bytes(&compile("xdp_md"))
                .unwrap()
                .load()
                .unwrap()
                .program("test")
                .unwrap()
                .runner()
                .unwrap();
            let mut buffer = uxdp::BurstBuffer::new();
            packets.iter().for_each(|packet| buffer.push(packet).unwrap());
            bencher.iter(|| runner.run_burst(buffer.burst()));
        });
    }
}

fn main() {
    uxdp_testkit::needs_root!();
    let criterion = Criterion::default()
        .sample_size(10)
        .nresamples(2000)
        .warm_up_time(Duration::from_millis(300))
        .measurement_time(Duration::from_millis(500));
    let mut criterion = criterion.configure_from_args();
    [examples, rbpf].into_iter().for_each(|group| group(&mut criterion));
    criterion.final_summary();
}
