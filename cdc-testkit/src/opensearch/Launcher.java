import java.nio.file.Path;
import java.util.Map;
import java.util.Set;
import org.elasticsearch.common.logging.LogConfigurator;
import org.elasticsearch.common.settings.Settings;
import org.elasticsearch.env.Environment;
import org.elasticsearch.node.Node;
import org.elasticsearch.plugins.PluginsLoader;

/** Starts Elasticsearch 9, of which only jars are published. Its arguments are its home and its config. */
public class Launcher {
  public static void main(String[] arguments) throws Exception {
    Path config = Path.of(arguments[1]);
    Settings.Builder builder = Settings.builder().loadFromPath(config.resolve("elasticsearch.yml"));
    Settings settings = builder.put("path.home", arguments[0]).put("node.name", "only").build();
    LogConfigurator.configureESLogging();
    LogConfigurator.configureWithoutConfig(settings);

    Environment environment = new Environment(settings, config);
    var bundles = PluginsLoader.loadModulesBundles(environment.modulesDir(), false);
    PluginsLoader loader = PluginsLoader.createPluginsLoader(bundles, Set.of(), Map.of(), false);
    new Node(environment, loader).start();
    Thread.sleep(Long.MAX_VALUE);
  }
}
