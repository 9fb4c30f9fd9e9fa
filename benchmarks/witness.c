/* witness: a streaming LLM server that knows the true timing of every request.
 *
 * It answers any POST with max_tokens one-token chunks, the first --ttft-ms after the request's
 * last byte and the rest --itl-ms apart, one write each, and logs when things really happened.
 * It is in C so that a client under test, not the server, is what saturates. Loopback only.
 *
 *   cc -O2 -o witness witness.c -lssl -lcrypto
 *   ./witness --port 0 --ttft-ms 50 --itl-ms 10 --log truth.csv --seconds 600
 *
 * The route picks the API. --end-ms sends the ending that long after the last token, not with it.
 * --pem FILE, holding a key and a certificate, turns on TLS.
 *
 * It prints its port, and stops on SIGTERM, SIGINT or after --seconds. Log columns, times in Unix
 * nanoseconds: seq (also in the reply's id, "w-<seq>"), arrival_ns (first request byte, by the
 * kernel's clock), first_token_ns, last_token_ns, body_bytes, tokens.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <openssl/ssl.h>
#include <signal.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/timerfd.h>
#include <time.h>
#include <unistd.h>

#define MAX_FD 65536

typedef struct {
    char *in, *out;
    size_t in_len, in_cap, out_len, out_cap;
    int64_t arrival, ready, first, last;
    long seq, body, tokens, sent;
    int streaming;
    enum { CHAT, COMPLETIONS, MESSAGES, RESPONSES, GENERATE } api;
    SSL *tls;
    unsigned generation; /* tells a timer of a closed connection from one of its successor */
} Conn;

typedef struct { int64_t due; int fd; unsigned generation; } Timer;

static Conn conns[MAX_FD];
static Timer heap[4 * MAX_FD];
static int heap_len, epoll_fd;
static int64_t ttft_ns, itl_ns, end_ns;
static SSL_CTX *tls_context;
static long next_seq;
static FILE *truth;
static volatile sig_atomic_t stopping;

static int64_t now_ns(void) {
    struct timespec t;
    clock_gettime(CLOCK_REALTIME, &t);
    return t.tv_sec * 1000000000LL + t.tv_nsec;
}

static void heap_push(Timer t) {
    int i = heap_len++;
    for (; i && heap[(i - 1) / 2].due > t.due; i = (i - 1) / 2) heap[i] = heap[(i - 1) / 2];
    heap[i] = t;
}

static Timer heap_pop(void) {
    Timer top = heap[0], t = heap[--heap_len];
    int i = 0;
    for (int c; (c = 2 * i + 1) < heap_len; i = c) {
        if (c + 1 < heap_len && heap[c + 1].due < heap[c].due) c++;
        if (heap[c].due >= t.due) break;
        heap[i] = heap[c];
    }
    heap[i] = t;
    return top;
}

static void drop(int fd) {
    Conn *c = &conns[fd];
    free(c->in);
    free(c->out);
    SSL_free(c->tls);
    *c = (Conn){.generation = c->generation + 1};
    close(fd);
}

static void watch(int fd, int op, unsigned events) {
    epoll_ctl(epoll_fd, op, fd, &(struct epoll_event){events, {.fd = fd}});
}

/* Writes now; what the socket does not take waits for EPOLLOUT. */
static void put_raw(int fd, const char *data, size_t n) {
    Conn *c = &conns[fd];
    if (!c->out_len) {
        ssize_t w = send(fd, data, n, MSG_NOSIGNAL);
        if (w == (ssize_t)n || (w < 0 && errno != EAGAIN)) return;
        if (w > 0) data += w, n -= w;
        watch(fd, EPOLL_CTL_MOD, EPOLLIN | EPOLLOUT);
    }
    if (c->out_len + n > c->out_cap) c->out = realloc(c->out, c->out_cap = 2 * (c->out_len + n));
    memcpy(c->out + c->out_len, data, n);
    c->out_len += n;
}

/* Encrypts if need be, and writes. Returns the time just before the write. */
static int64_t put(int fd, const char *data, size_t n) {
    Conn *c = &conns[fd];
    char sealed[16384];
    if (c->tls) {
        if (n) SSL_write(c->tls, data, n);
        int size = BIO_read(SSL_get_wbio(c->tls), sealed, sizeof sealed);
        data = sealed, n = size > 0 ? size : 0;
    }
    int64_t at = now_ns();
    if (n) put_raw(fd, data, n);
    return at;
}

static void flush(int fd) {
    Conn *c = &conns[fd];
    ssize_t w = send(fd, c->out, c->out_len, MSG_NOSIGNAL);
    if (w <= 0) return;
    memmove(c->out, c->out + w, c->out_len -= w);
    if (!c->out_len) watch(fd, EPOLL_CTL_MOD, EPOLLIN);
}

/* Appends one SSE event to `to` as one HTTP chunk. */
__attribute__((format(printf, 2, 3))) static int event(char *to, const char *format, ...) {
    char text[1024];
    va_list values;
    va_start(values, format);
    int n = vsnprintf(text, sizeof text, format, values);
    va_end(values);
    return sprintf(to, "%x\r\n%s\n\n\r\n", n + 2, text);
}

#define OPENAI(object) "data: {\"id\":\"w-%ld\",\"object\":\"" object "\",\"created\":1700000000,\"model\":\"witness\","
#define CHAT_FRAME OPENAI("chat.completion.chunk")
#define TEXT_FRAME OPENAI("text_completion")
#define USAGE "\"choices\":[],\"usage\":{\"prompt_tokens\":%ld,\"completion_tokens\":%ld,\"total_tokens\":%ld}}"
#define NAMED(type) "event: " type "\ndata: {\"type\":\"" type "\""
#define META "\"meta_info\":{\"id\":\"w-%ld\",\"prompt_tokens\":%ld,\"completion_tokens\":%ld,\"finish_reason\":"

static int opening(char *to, Conn *c) {
    if (c->api != MESSAGES) return 0;
    return event(to, NAMED("message_start") ",\"message\":{\"id\":\"w-%ld\",\"usage\":{\"input_tokens\":%ld}}}",
                 c->seq, c->body / 4);
}

static int token(char *to, Conn *c) {
    switch (c->api) {
    case CHAT: return event(to, CHAT_FRAME "\"choices\":[{\"index\":0,\"delta\":{\"content\":\" the\"},"
                                           "\"logprobs\":null,\"finish_reason\":null}]}", c->seq);
    case COMPLETIONS: return event(to, TEXT_FRAME "\"choices\":[{\"index\":0,\"text\":\" the\","
                                                  "\"logprobs\":null,\"finish_reason\":null}]}", c->seq);
    case MESSAGES: return event(to, NAMED("content_block_delta") ",\"index\":0,"
                                    "\"delta\":{\"type\":\"text_delta\",\"text\":\" the\"}}");
    case RESPONSES: return event(to, NAMED("response.output_text.delta") ",\"item_id\":\"m-%ld\",\"output_index\":0,"
                                     "\"content_index\":0,\"delta\":\" the\"}", c->seq);
    default: return event(to, "data: {\"text\":\" the\",\"output_ids\":[262]," META "null}}",
                          c->seq, c->body / 4, c->sent + 1);
    }
}

static int ending(char *to, Conn *c) {
    long in = c->body / 4, out = c->tokens;
    int n;
    switch (c->api) {
    case CHAT:
        n = event(to, CHAT_FRAME "\"choices\":[{\"index\":0,\"delta\":{},\"finish_reason\":\"length\"}]}", c->seq);
        n += event(to + n, CHAT_FRAME USAGE, c->seq, in, out, in + out);
        break;
    case COMPLETIONS:
        n = event(to, TEXT_FRAME "\"choices\":[{\"index\":0,\"text\":\"\",\"finish_reason\":\"length\"}]}", c->seq);
        n += event(to + n, TEXT_FRAME USAGE, c->seq, in, out, in + out);
        break;
    case MESSAGES:
        n = event(to, NAMED("message_delta") ",\"delta\":{\"stop_reason\":\"max_tokens\"},"
                      "\"usage\":{\"output_tokens\":%ld}}", out);
        n += event(to + n, NAMED("message_stop") "}");
        break;
    case RESPONSES:
        n = event(to, NAMED("response.completed") ",\"response\":{\"id\":\"w-%ld\",\"status\":\"completed\","
                      "\"usage\":{\"input_tokens\":%ld,\"output_tokens\":%ld}}}", c->seq, in, out);
        break;
    default: n = event(to, "data: {\"text\":\"\"," META "{\"type\":\"length\"}}}", c->seq, in, out);
    }
    if (c->api != MESSAGES && c->api != RESPONSES) n += event(to + n, "data: [DONE]");
    return n + sprintf(to + n, "0\r\n\r\n");
}

/* Sends the next token, or the ending, or the last token and the ending together. */
static void send_next(int fd) {
    Conn *c = &conns[fd];
    char buf[2048];
    int n = 0, has_token = c->sent < c->tokens;
    if (has_token) {
        n = token(buf, c);
        c->sent++;
    }
    int ends = c->sent == c->tokens && !(has_token && end_ns);
    if (ends) n += ending(buf + n, c);
    int64_t at = put(fd, buf, n);
    if (has_token) c->last = at;
    if (has_token && c->sent == 1) c->first = at;
    if (!ends) {
        int64_t due = c->sent < c->tokens ? c->ready + ttft_ns + c->sent * itl_ns : at + end_ns;
        heap_push((Timer){due, fd, c->generation});
        return;
    }
    c->streaming = 0;
    fprintf(truth, "%ld,%ld,%ld,%ld,%ld,%ld\n", c->seq, c->arrival, c->first, c->last, c->body, c->tokens);
}

static long number_after(const char *body, size_t n, const char *key) {
    const char *p = memmem(body, n, key, strlen(key));
    return p ? atol(p + strlen(key)) : 0;
}

/* Starts the reply once the buffer holds a whole request. */
static void try_request(int fd) {
    Conn *c = &conns[fd];
    char *end = memmem(c->in, c->in_len, "\r\n\r\n", 4), buf[1024];
    if (!end || c->streaming) return;
    *end = 0;
    char *length = strcasestr(c->in, "\ncontent-length:");
    c->api = strstr(c->in, "/chat/") ? CHAT : strstr(c->in, "/messages") ? MESSAGES
           : strstr(c->in, "/responses") ? RESPONSES : strstr(c->in, "/generate") ? GENERATE : COMPLETIONS;
    *end = '\r';
    char *body = end + 4;
    c->body = length ? atol(length + 16) : 0;
    if (c->in + c->in_len < body + c->body) return;
    c->in_len = 0;
    if (strncmp(c->in, "POST", 4)) {
        const char *models = "{\"object\":\"list\",\"data\":[{\"id\":\"witness\",\"object\":\"model\"}]}";
        put(fd, buf, sprintf(buf, "HTTP/1.1 200 OK\r\nContent-Type: application/json\r\n"
                                  "Content-Length: %zu\r\n\r\n%s", strlen(models), models));
        return;
    }
    const char *keys[] = {"\"max_tokens\":", "\"max_completion_tokens\":", "\"max_output_tokens\":", "\"max_new_tokens\":"};
    c->tokens = 0;
    for (int i = 0; i < 4 && c->tokens < 1; i++) c->tokens = number_after(body, c->body, keys[i]);
    if (c->tokens < 1) c->tokens = 16;
    c->seq = next_seq++, c->sent = 0, c->streaming = 1, c->ready = now_ns();
    int n = sprintf(buf, "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream; charset=utf-8\r\n"
                         "Transfer-Encoding: chunked\r\n\r\n");
    put(fd, buf, n + opening(buf + n, c));
    heap_push((Timer){c->ready + ttft_ns, fd, c->generation});
}

static void receive(int fd) {
    Conn *c = &conns[fd];
    if (c->in_cap - c->in_len < 16384) c->in = realloc(c->in, c->in_cap = 2 * c->in_cap + 32768);
    char control[64];
    struct iovec io = {c->in + c->in_len, c->in_cap - c->in_len - 1};
    struct msghdr m = {.msg_iov = &io, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};
    ssize_t n = recvmsg(fd, &m, 0);
    if (n <= 0) {
        if (!n || errno != EAGAIN) drop(fd);
        return;
    }
    if (!c->in_len) {
        struct cmsghdr *h = CMSG_FIRSTHDR(&m);
        struct timespec *t = h ? (struct timespec *)CMSG_DATA(h) : NULL;
        c->arrival = t ? t->tv_sec * 1000000000LL + t->tv_nsec : now_ns();
    }
    if (c->tls) {
        BIO_write(SSL_get_rbio(c->tls), c->in + c->in_len, n);
        for (;; c->in_len += n) {
            if (c->in_cap - c->in_len < 16385) c->in = realloc(c->in, c->in_cap *= 2);
            if ((n = SSL_read(c->tls, c->in + c->in_len, 16384)) <= 0) break;
        }
        n = 0;
        put(fd, NULL, 0); /* the handshake's own messages */
    }
    c->in[c->in_len += n] = 0;
    try_request(fd);
}

static void welcome(int fd) {
    if (tls_context) {
        conns[fd].tls = SSL_new(tls_context);
        SSL_set_bio(conns[fd].tls, BIO_new(BIO_s_mem()), BIO_new(BIO_s_mem()));
        SSL_set_accept_state(conns[fd].tls);
    }
    watch(fd, EPOLL_CTL_ADD, EPOLLIN);
}

static void on_signal(int signal) { stopping = signal; }

int main(int argc, char **argv) {
    int port = 0, on = 1;
    double seconds = 600;
    const char *log = "/dev/null", *pem = NULL;
    for (int i = 1; i + 1 < argc; i += 2) {
        if (!strcmp(argv[i], "--port")) port = atoi(argv[i + 1]);
        else if (!strcmp(argv[i], "--ttft-ms")) ttft_ns = atof(argv[i + 1]) * 1e6;
        else if (!strcmp(argv[i], "--itl-ms")) itl_ns = atof(argv[i + 1]) * 1e6;
        else if (!strcmp(argv[i], "--end-ms")) end_ns = atof(argv[i + 1]) * 1e6;
        else if (!strcmp(argv[i], "--pem")) pem = argv[i + 1];
        else if (!strcmp(argv[i], "--seconds")) seconds = atof(argv[i + 1]);
        else if (!strcmp(argv[i], "--log")) log = argv[i + 1];
        else return fprintf(stderr, "unknown option %s\n", argv[i]), 2;
    }
    if (pem && !((tls_context = SSL_CTX_new(TLS_server_method())) && SSL_CTX_use_certificate_chain_file(tls_context, pem) == 1
                 && SSL_CTX_use_PrivateKey_file(tls_context, pem, SSL_FILETYPE_PEM) == 1))
        return fprintf(stderr, "%s holds no key and certificate\n", pem), 2;
    if (!(truth = fopen(log, "w"))) return perror(log), 1;
    fputs("seq,arrival_ns,first_token_ns,last_token_ns,body_bytes,tokens\n", truth);
    signal(SIGTERM, on_signal);
    signal(SIGINT, on_signal);
    prctl(PR_SET_TIMERSLACK, 1);

    int listener = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof address;
    setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    setsockopt(listener, SOL_SOCKET, SO_TIMESTAMPNS, &on, sizeof on);
    setsockopt(listener, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    if (bind(listener, (struct sockaddr *)&address, size) || listen(listener, 16384)) return perror("listen"), 1;
    getsockname(listener, (struct sockaddr *)&address, &size);
    printf("%d\n", ntohs(address.sin_port));
    fflush(stdout);

    int alarm = timerfd_create(CLOCK_REALTIME, TFD_NONBLOCK);
    epoll_fd = epoll_create1(0);
    watch(listener, EPOLL_CTL_ADD, EPOLLIN);
    watch(alarm, EPOLL_CTL_ADD, EPOLLIN);
    for (int64_t end = now_ns() + seconds * 1e9, armed = 0; !stopping && now_ns() < end;) {
        for (int budget = 256; budget && heap_len && heap[0].due <= now_ns(); budget--) {
            Timer t = heap_pop();
            if (conns[t.fd].generation == t.generation) send_next(t.fd);
        }
        int64_t due = heap_len ? heap[0].due : end;
        int behind = due <= now_ns();
        if (!behind && due != armed) {
            struct itimerspec when = {.it_value = {due / 1000000000, due % 1000000000}};
            timerfd_settime(alarm, TFD_TIMER_ABSTIME, &when, NULL);
            armed = due;
        }
        struct epoll_event events[256];
        int n = epoll_wait(epoll_fd, events, 256, behind ? 0 : 1000);
        for (int i = 0; i < n; i++) {
            int fd = events[i].data.fd;
            uint64_t ticks;
            if (fd == alarm) {
                if (read(alarm, &ticks, sizeof ticks) > 0) armed = 0;
            } else if (fd == listener) {
                for (int client; (client = accept4(listener, NULL, NULL, SOCK_NONBLOCK)) >= 0;)
                    if (client < MAX_FD) welcome(client);
                    else close(client);
            } else {
                if (events[i].events & EPOLLOUT) flush(fd);
                if (events[i].events & ~EPOLLOUT) receive(fd);
            }
        }
    }
    return fclose(truth) != 0;
}
