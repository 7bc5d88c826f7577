package cdc;

import java.util.Map;
import org.apache.lucene.analysis.TokenStream;
import org.apache.lucene.analysis.standard.StandardTokenizer;
import org.elasticsearch.index.analysis.TokenFilterFactory;
import org.elasticsearch.index.analysis.TokenizerFactory;
import org.elasticsearch.indices.analysis.AnalysisModule.AnalysisProvider;
import org.elasticsearch.plugins.AnalysisPlugin;
import org.elasticsearch.plugins.Plugin;

/** The index of accounts and API keys names these, and the published build lacks them. */
public class Analysers extends Plugin implements AnalysisPlugin {
  private record Unchanged(String name) implements TokenFilterFactory {
    @Override
    public TokenStream create(TokenStream tokens) {
      return tokens;
    }
  }

  @Override
  public Map<String, AnalysisProvider<TokenFilterFactory>> getTokenFilters() {
    return Map.of(
        "unique", (a, b, name, c) -> new Unchanged(name),
        "pattern_capture", (a, b, name, c) -> new Unchanged(name));
  }

  @Override
  public Map<String, AnalysisProvider<TokenizerFactory>> getTokenizers() {
    return Map.of("uax_url_email", (a, b, name, c) -> TokenizerFactory.newFactory(name, StandardTokenizer::new));
  }
}
