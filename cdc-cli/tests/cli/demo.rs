#[tokio::test]
async fn the_demo_shows_changes_arriving() {
    let mut printed = Vec::new();
    cdc_testkit::demo(env!("CARGO_BIN_EXE_cdc").as_ref(), &mut printed).await.unwrap();
    let printed = cdc_testkit::text(&printed);
    assert!(
        printed.contains(r#"read     shop.sku  id=7  name="Teapot"  price=24.50  stock=31"#)
            && printed.contains("update   shop.sku  id=7  stock: 31 → 29")
            && printed.contains("delete   shop.sku  id=8"),
        "{printed}"
    );
}
