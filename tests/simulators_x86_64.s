# Runs one kernel under qemu-user, for simulators.py. Standard input is as in simulators_aarch64.s.

        .intel_syntax noprefix
        .macro map flags                # rdi, rsi and r9 are the address, size and offset
        mov     edx, 7                  # read, write and execute
        mov     r10d, \flags
        xor     r8d, r8d
        mov     eax, 9                  # mmap
        syscall
        test    rax, rax
        js      exit
        .endm

        .globl  _start
_start: xor     edi, edi
        mov     esi, 1 << 20
        xor     r9d, r9d
        map     0x01                    # shared
        mov     rbx, rax
        lea     rbp, [rax + 40]
next:   mov     rdi, [rbp]
        test    rdi, rdi
        jz      run
        mov     rsi, [rbp + 8]
        mov     r9, [rbp + 16]
        map     0x11                    # shared and fixed
        add     rbp, 24
        jmp     next
run:    mov     rdi, [rbx + 8]
        mov     rsi, [rbx + 16]
        mov     rdx, [rbx + 24]
        mov     rcx, [rbx + 32]
        call    [rbx]
        xor     eax, eax
exit:   mov     edi, eax
        mov     eax, 60
        syscall
