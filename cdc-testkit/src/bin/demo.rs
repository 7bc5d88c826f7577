//! `cargo demo`.

#[tokio::main]
async fn main() -> std::io::Result<()> {
    cdc_testkit::demo(&cdc_testkit::build_cdc(), &mut std::io::stdout()).await
}
