import java.net.URI;
import java.net.http.*;

/** Prints the status that Java's default client gets for each URL and BODY. No BODY is a GET. */
class Fetch {
  public static void main(String[] given) throws Exception {
    for (int i = 0; i < given.length; i += 2) {
      var request = HttpRequest.newBuilder(URI.create(given[i])).header("Content-Type", "application/json");
      if (!given[i + 1].isEmpty()) request.POST(HttpRequest.BodyPublishers.ofString(given[i + 1]));
      var client = HttpClient.newHttpClient();
      System.out.println(client.send(request.build(), HttpResponse.BodyHandlers.discarding()).statusCode());
    }
  }
}
