//! An instance's side of `uxdp profile`.

use std::io;

use serde_json::json;

use super::Conversation;
use crate::Error;
use crate::inspect::{Host, count_paths, image_after};

impl Conversation<'_> {
    /// Sends the image that follows a serial number, or null.
    pub fn send_image(&self, after: u64) -> io::Result<()> {
        let image = image_after(after);
        self.reply(Ok((
            json!({ "image": image.as_deref() }),
            image.as_ref().map_or(&[], |image| &image.object),
        )))
    }

    /// Counts until the client stops writing or the instance ends, and sends the counts.
    pub fn count_paths(&self, host: &dyn Host) -> io::Result<()> {
        let wait = || self.agree().map(|()| _ = self.request()).map_err(Error::system("reach the client"));
        self.reply(count_paths(host, wait).map(|trails| (json!(trails), &[][..])))
    }
}
