import java.net.*;
import org.apache.hadoop.fs.*;
import org.apache.hadoop.hdfs.*;
import org.apache.hadoop.hdfs.server.datanode.DataNode;
import org.apache.hadoop.hdfs.server.namenode.NameNode;

/** A NameNode on the first port and two DataNodes. The second port opens once they can store a file. */
public class Cluster {
  public static void main(String[] arguments) {
    try {
      serve(arguments);
    } catch (Throwable error) {
      error.printStackTrace();
      System.exit(1);
    }
  }

  static void serve(String[] arguments) throws Exception {
    // Lets them share a process.
    org.apache.hadoop.metrics2.lib.DefaultMetricsSystem.setMiniClusterMode(true);
    var settings = new HdfsConfiguration();
    settings.set("fs.defaultFS", "hdfs://127.0.0.1:" + arguments[0]);
    settings.set("hadoop.tmp.dir", new java.io.File("data").getAbsolutePath());
    for (var name : new String[] {"namenode.http-address", "datanode.address", "datanode.ipc.address", "datanode.http.address"}) {
      settings.set("dfs." + name, "127.0.0.1:0");
    }
    settings.set("dfs.datanode.hostname", "127.0.0.1");
    settings.set("dfs.replication", "2");
    // With this and two replicas, a client does not wait half a second at each close for a report.
    settings.set("dfs.namenode.file.close.num-committed-allowed", "1");
    NameNode.format(settings);
    NameNode.createNameNode(new String[0], settings);
    for (var name : new String[] {"first", "second"}) {
      var own = new HdfsConfiguration(settings);
      own.set("dfs.datanode.data.dir", new java.io.File("data", name).getAbsolutePath());
      DataNode.createDataNode(new String[0], own);
    }
    var files = (DistributedFileSystem) FileSystem.get(settings);
    while (java.util.Arrays.stream(files.getDataNodeStats()).filter(it -> it.getRemaining() > 0).count() < 2) {
      Thread.sleep(20);
    }
    var ready = new ServerSocket(Integer.parseInt(arguments[1]), 1, InetAddress.getByName("127.0.0.1"));
    while (true) {
      ready.accept().close();
    }
  }
}
