import com.fasterxml.jackson.databind.ObjectMapper;
import java.math.BigDecimal;
import java.net.*;
import java.nio.charset.StandardCharsets;
import java.time.*;
import java.time.format.DateTimeFormatter;
import java.util.*;
import org.apache.spark.sql.*;
import scala.jdk.javaapi.CollectionConverters;

/** Runs the one statement that each connection sends, and answers in JSON. */
public class Shell {
  static final DateTimeFormatter CLOCK = DateTimeFormatter.ofPattern("uuuu-MM-dd HH:mm:ss.SSSSSS");

  public static void main(String[] arguments) throws Exception {
    var spark = SparkSession.builder().enableHiveSupport().getOrCreate();
    spark.sql("SHOW DATABASES").collectAsList();
    var server = new ServerSocket(Integer.parseInt(arguments[0]), 50, InetAddress.getByName("127.0.0.1"));
    while (true) {
      var socket = server.accept();
      new Thread(null, () -> serve(spark, socket), "query", 16 << 20).start();
    }
  }

  static void serve(SparkSession spark, Socket socket) {
    try (socket) {
      var sql = new String(socket.getInputStream().readAllBytes(), StandardCharsets.UTF_8);
      if (!sql.isEmpty()) {
        socket.getOutputStream().write(new ObjectMapper().writeValueAsBytes(answer(spark, sql)));
      }
    } catch (Exception error) {
      error.printStackTrace();
    }
  }

  static Object answer(SparkSession spark, String sql) {
    try {
      var result = spark.sql(sql);
      var columns = Arrays.stream(result.schema().fields()).map(it -> List.of(it.name(), it.dataType().catalogString()));
      var rows = result.collectAsList().stream().map(row -> cell(row.toSeq()));
      return Map.of("columns", columns.toList(), "rows", rows.toList());
    } catch (Throwable error) {
      return Map.of("error", error + "\n" + error.getCause());
    }
  }

  static Object cell(Object value) {
    if (value instanceof scala.collection.Seq<?> list) return CollectionConverters.asJava(list).stream().map(Shell::cell).toList();
    if (value instanceof byte[] bytes) return HexFormat.of().formatHex(bytes);
    if (value instanceof BigDecimal number) return number.toPlainString();
    if (value instanceof Instant at) return CLOCK.format(at.atOffset(ZoneOffset.UTC));
    if (value instanceof LocalDateTime at) return CLOCK.format(at);
    return value == null ? null : value.toString();
  }
}
