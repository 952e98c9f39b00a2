//! Serves a folder over HTTP/3. An XDP program sends one UDP port to the server's threads, each
//! with a queue of its own, and all else to the host. `--backend kernel` uses an ordinary socket instead.
//!
//! ```sh
//! make examples && sudo target/release/examples/quic_gateway --iface eth1 --root /srv/video
//! sudo uxdp dump -w - udp port 4433 | tshark -r -
//! ```

mod common;

use std::fs::File;
use std::io::Read;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use bytes::Bytes;
use clap::Parser;
use common::{Backend, Network};
use http::{Method, Response, StatusCode};
use quinn::crypto::rustls::QuicServerConfig;
use quinn::rustls::pki_types::pem::PemObject;
use quinn::rustls::pki_types::{CertificateDer, PrivateKeyDer, PrivatePkcs8KeyDer};
use quinn::{AsyncUdpSocket, Endpoint, Runtime, ServerConfig, TokioRuntime};
use uxdp::QuinnSocket;

const CHUNK: u64 = 256 << 10;

#[derive(Parser)]
struct Options {
    #[command(flatten)]
    network: Network,
    /// The folder to serve
    #[arg(long)]
    root: PathBuf,
    /// A PEM file with the certificates and their key [default: self-signed, for localhost]
    #[arg(long)]
    pem: Option<PathBuf>,
}

fn server_config(pem: Option<&Path>) -> Result<ServerConfig> {
    let (chain, key) = match pem {
        Some(pem) => (
            CertificateDer::pem_file_iter(pem)?.collect::<Result<_, _>>()?,
            PrivateKeyDer::from_pem_file(pem)?,
        ),
        None => {
            let own = rcgen::generate_simple_self_signed(["localhost".into()])?;
            (vec![own.cert.der().clone()], PrivatePkcs8KeyDer::from(own.signing_key.serialize_der()).into())
        }
    };
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds quickly")]
    let provider = Arc::new(quinn::rustls::crypto::ring::default_provider());
    let builder =
        quinn::rustls::ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    let mut tls = builder.with_no_client_auth().with_single_cert(chain, key)?;
    tls.alpn_protocols = vec![b"h3".into()];
    Ok(ServerConfig::with_crypto(Arc::new(QuicServerConfig::try_from(tls)?)))
}

/// The file and its size, if the path names one inside the root.
fn open(root: &Path, path: &str) -> Option<(File, u64)> {
    let path = Path::new(path.trim_start_matches('/'));
    let is_inside = path.components().all(|part| matches!(part, Component::Normal(_)));
    let path = Some(root.join(path)).filter(|path| is_inside && path.is_file())?;
    Some((File::open(&path).ok()?, path.metadata().ok()?.len()))
}

async fn answer(
    request: h3::server::RequestResolver<h3_quinn::Connection, Bytes>,
    root: Arc<Path>,
) -> Result<()> {
    let (request, mut stream) = request.resolve_request().await?;
    let file = open(&root, request.uri().path());
    let (status, size) = match &file {
        _ if ![Method::GET, Method::HEAD].contains(request.method()) => (StatusCode::METHOD_NOT_ALLOWED, 0),
        Some((_, size)) => (StatusCode::OK, *size),
        None => (StatusCode::NOT_FOUND, 0),
    };
    stream.send_response(Response::builder().status(status).header("content-length", size).body(())?).await?;
    if let Some((file, _)) = file.filter(|_| request.method() == Method::GET) {
        for _ in 0..size.div_ceil(CHUNK) {
            // The read blocks, which suits files that are in the page cache.
            let mut chunk = Vec::with_capacity(CHUNK as usize);
            (&file).take(CHUNK).read_to_end(&mut chunk)?;
            stream.send_data(chunk.into()).await?;
        }
    }
    Ok(stream.finish().await?)
}

async fn converse(incoming: quinn::Incoming, root: Arc<Path>) -> Result<()> {
    let mut connection = h3::server::Connection::new(h3_quinn::Connection::new(incoming.await?)).await?;
    while let Some(request) = connection.accept().await? {
        tokio::spawn(answer(request, root.clone()));
    }
    Ok(())
}

/// One thread's server. Nothing in it knows which kind of socket it has.
fn serve(
    config: &ServerConfig,
    root: &Path,
    socket: impl FnOnce() -> Result<Arc<dyn AsyncUdpSocket>>,
) -> Result<()> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let endpoint = Endpoint::new_with_abstract_socket(
            Default::default(),
            Some(config.clone()),
            socket()?,
            Arc::new(TokioRuntime),
        )?;
        while let Some(incoming) = endpoint.accept().await {
            tokio::spawn(converse(incoming, root.into()));
        }
        Ok(())
    })
}

fn main() -> Result<()> {
    let Options { network, root, pem } = Options::parse();
    let config = server_config(pem.as_deref())?;
    if network.backend != Backend::Kernel {
        return network.serve_each("gateway", |socket| {
            serve(&config, &root, || Ok(Arc::new(QuinnSocket::new(socket)?)))
        });
    }
    let socket = std::net::UdpSocket::bind(network.listen)?;
    eprintln!("serving {}", network.listen);
    serve(&config, &root, || Ok(TokioRuntime.wrap_udp_socket(socket)?))
}
